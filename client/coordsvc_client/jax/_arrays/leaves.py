"""The description of one leaf of a state. Nothing is pickled."""

import inspect
import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike, NDArray

from coordsvc_client import InvalidRequest

HostArray = NDArray[Any]
WIDE_DTYPES = ("int64", "uint64", "float64", "complex128")

# JAX on the CPU takes over a buffer that is aligned to this, where it would otherwise copy it.
_ALIGNMENT = 64
_DTYPE_NAME = re.compile(r"[a-z]{3}[a-z0-9_]+(\[\d*[a-zA-Z]+\])?")
# How each Python value is written as text, exactly, and read again.
_PYTHON_TYPES: dict[type, tuple[Callable[[Any], str], Callable[[str], Any]]] = {
    bool: (str, "True".__eq__),
    int: (hex, lambda text: int(text, 16)),
    float: (float.hex, float.fromhex),
    complex: (repr, complex),
    str: (str, str),
    bytes: (bytes.hex, bytes.fromhex),
}


@dataclass(frozen=True)
class Leaf:
    """Its fields are part of the checkpoint format, and of the workers' protocol."""

    name: str
    kind: str
    """One of jax, key, numpy, numpy scalar and python."""
    dtype: str
    """For a key, that of its data. For a Python value, its type."""
    shape: tuple[int, ...] = ()
    detail: str = ""
    """A Python value as text, a key's implementation, or "weak" for a weakly typed array."""
    initial_dtype: str = ""
    """What the array's dtype was at the start of the run, if a step has changed it since."""

    @property
    def has_data(self) -> bool:
        return self.kind != "python" and math.prod(self.shape) > 0

    def __str__(self) -> str:
        if self.kind == "python":
            return f"a Python {self.dtype}"
        if self.kind == "key":
            return f"key<{self.detail}>{list(self.shape[:-1])}"
        return f"{self.dtype}{list(self.shape)}"

    def fits(self, other: "Leaf") -> bool:
        """Can one stand for the other, with the dtypes that they have now or had at the start?"""
        return any(ours._matches(theirs) for ours in self._forms() for theirs in other._forms())

    def following(self, before: "Leaf") -> "Leaf":
        """This leaf, as what a step has made of that one."""
        initial = before.initial_dtype or (before.dtype if before.kind != "python" else "")
        changed = initial not in ("", self.dtype) and "key" not in (self.kind, before.kind)
        return replace(self, initial_dtype=initial) if changed else self

    def _forms(self) -> Iterator["Leaf"]:
        yield self
        if self.initial_dtype and self.kind != "python":
            yield replace(self, dtype=self.initial_dtype)

    def _matches(self, other: "Leaf") -> bool:
        """A jitted step turns NumPy and Python values into JAX's."""
        kinds = {self.kind, other.kind}
        if self.shape != other.shape:
            return False
        if "key" in kinds:
            return self == other
        if "python" in kinds:
            texts = {each.dtype for each in (self, other) if each.dtype in ("str", "bytes")}
            return not texts or self.dtype == other.dtype
        if "jax" in kinds and len(kinds) == 2:
            return len({jax.dtypes.canonicalize_dtype(e.dtype) for e in (self, other)}) == 1
        return self.dtype == other.dtype


def leaf_name(path: Iterable[Any]) -> str:
    """Such as params.dense.0.kernel. Checkpoints hold these, so they do not rest on JAX's reprs."""

    def part(key: Any) -> str:
        return str(
            next((getattr(key, at) for at in ("key", "name", "idx") if hasattr(key, at)), key)
        )

    return ".".join(map(part, path)) or "root"


def on_cpu(array: jax.Array) -> bool:
    device: Any = next(iter(array.sharding.device_set))
    return bool(device.platform == "cpu")


def is_offloaded(sharding: Any) -> bool:
    """Such as to pinned host memory, on which not every device can compute."""
    return bool(sharding.memory_kind != next(iter(sharding.device_set)).default_memory().kind)


def check_readable(name: str, sharding: Any) -> None:
    if isinstance(sharding, jax.NamedSharding) and sharding.spec.unreduced:
        raise InvalidRequest(
            f"the leaf {name!r} is unreduced, so JAX cannot read it; first add it up over this "
            "worker's devices, with jax.sharding.reshard"
        )


def is_key(value: Any) -> bool:
    return isinstance(value, jax.Array) and _is_key_dtype(value.dtype)


@cache
def _is_key_dtype(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jax.dtypes.prng_key))


@cache
def _key_form(dtype: Any) -> tuple[str, tuple[int, ...], str]:
    """The dtype and shape of one key's data, and its implementation."""
    names = []

    def data_of(key: jax.Array) -> jax.Array:
        names.append(str(jax.random.key_impl(key)))
        return jax.random.key_data(key)

    data = jax.eval_shape(data_of, jax.ShapeDtypeStruct((), dtype))
    return data.dtype.name, data.shape, names[0]


def describe_leaf(name: str, value: Any) -> Leaf:
    """It reads no array, so the value may have been donated, or be a `ShapeDtypeStruct`."""
    concrete = isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)
    if concrete or isinstance(value, jax.ShapeDtypeStruct):
        if concrete:
            check_readable(name, value.sharding)
        if _is_key_dtype(value.dtype):
            dtype, shape, implementation = _key_form(value.dtype)
            return Leaf(name, "key", dtype, value.shape + shape, implementation)
        return Leaf(name, "jax", value.dtype.name, value.shape, "weak" * value.weak_type)
    if isinstance(value, np.ndarray | np.generic):
        if _holds_numbers(value.dtype) and not hasattr(value, "mask"):  # A copy would lose it.
            kind = "numpy" if isinstance(value, np.ndarray) else "numpy scalar"
            return Leaf(name, kind, value.dtype.name, value.shape)
    elif type(value) in _PYTHON_TYPES:
        return Leaf(name, "python", type(value).__name__, (), _PYTHON_TYPES[type(value)][0](value))
    if inspect.iscoroutine(value):
        value.close()
        raise InvalidRequest(f"the leaf {name!r} is a call of {value.__qualname__}; await it")
    raise InvalidRequest(
        f"the leaf {name!r} is {value!r:.60}; a state holds only arrays of numbers, PRNG keys, and "
        "Python numbers, str and bytes, so keep anything else outside it"
    )


def is_possible(leaf: Leaf) -> bool:
    """Could `describe_leaf` have made it? Only then may its fields reach NumPy or JAX."""
    if leaf.initial_dtype and (leaf.kind == "key" or not _names_numbers(leaf.initial_dtype)):
        return False
    match leaf.kind, leaf.shape, leaf.detail:
        case "python", (), _:
            try:
                python_value(leaf)
            except (KeyError, ValueError, OverflowError):
                return False
            return True
        case ("numpy", _, "") | ("numpy scalar", (), ""):
            return _names_numbers(leaf.dtype)
        case ("jax", _, "" | "weak") | ("key", _, _):
            return _names_numbers(leaf.dtype) and hasattr(jnp, leaf.dtype)
    return False


def _holds_numbers(dtype: np.dtype[Any]) -> bool:
    return bool(dtype == np.bool_ or jnp.issubdtype(dtype, jnp.number))


def _names_numbers(name: str) -> bool:
    # NumPy also reads names such as "V1000000000" and "(999,999)u1", which are items of any size.
    if not _DTYPE_NAME.fullmatch(name):
        return False
    try:
        dtype = jnp.dtype(name)
    except (TypeError, ValueError):
        return False
    return dtype.name == name and _holds_numbers(dtype)


def python_value(leaf: Leaf) -> Any:
    readers = {kind.__name__: read for kind, (_, read) in _PYTHON_TYPES.items()}
    return readers[leaf.dtype](leaf.detail)


def weakly_typed(data: HostArray) -> Any:
    """A weak type decides what later results are promoted to, so it must be kept."""
    weak = jnp.full(data.shape, {"f": 0.0, "c": 0j}.get(data.dtype.kind, 0))
    return weak.at[...].set(data) if weak.dtype == data.dtype else jnp.asarray(data)


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> HostArray:
    size = math.prod(shape) * jnp.dtype(dtype).itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(jnp.dtype(dtype)).reshape(shape)


def bytes_of(array: HostArray) -> memoryview:
    """Goes through uint8, since bfloat16 and its kin do not support the buffer protocol."""
    return array.reshape(-1).view(np.uint8).data
