"""The description of one leaf of a state. Nothing is pickled."""

import inspect
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike, NDArray

from coordsvc_client import InvalidRequest

HostArray = NDArray[Any]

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
        """Can one stand for the other? A jitted step turns NumPy and Python values into JAX's."""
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


def is_key(value: Any) -> bool:
    return isinstance(value, jax.Array) and _is_key_dtype(value.dtype)


@cache
def _is_key_dtype(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jax.dtypes.prng_key))


def describe_leaf(name: str, value: Any) -> Leaf:
    if isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer):
        if not value.is_fully_addressable:
            raise InvalidRequest(
                f"the leaf {name!r} is sharded over several processes; each worker must hold the "
                "whole state on its own devices, so do not use jax.distributed with train"
            )
        if is_key(value):
            data = jax.random.key_data(value)
            return Leaf(name, "key", data.dtype.name, data.shape, str(jax.random.key_impl(value)))
        return Leaf(name, "jax", value.dtype.name, value.shape, "weak" * value.weak_type)
    if isinstance(value, np.ndarray | np.generic):
        if _holds_numbers(value.dtype):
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


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> HostArray:
    size = math.prod(shape) * jnp.dtype(dtype).itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(jnp.dtype(dtype)).reshape(shape)


def bytes_of(array: HostArray) -> memoryview:
    """Goes through uint8, since bfloat16 and its kin do not support the buffer protocol."""
    return array.reshape(-1).view(np.uint8).data
