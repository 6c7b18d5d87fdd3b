"""Lays a pytree out as flat arrays for the ring, and puts the totals back."""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from coordsvc_client import InvalidRequest
from coordsvc_client.jax._arrays.leaves import HostArray, on_device_of, place, to_host
from coordsvc_client.jax._arrays.snapshot import leaf_names

# Below this, copying a leaf into a shared buffer costs less than sending it by itself.
_PACK_BELOW_BYTES = 1 << 18

_Unpack = Callable[[HostArray], Sequence[Any]]


class Summands:
    def __init__(self, tree: Any, *, mean: bool) -> None:
        given, structure = jax.tree.flatten(tree)
        self._arrays = []
        for index, value in enumerate(given):
            if (problem := _problem(value)) is not None:
                raise InvalidRequest(f"cannot sum the leaf {leaf_names(tree)[index]!r}: {problem}")
            self._arrays.append(_as_array(value, mean))
        slots = tuple(map(_slot, given, self._arrays))
        self._layout = _layout(structure, slots, mean)
        self._structure = structure
        self.digest = self._layout.digest

    def __str__(self) -> str:
        counts = Counter(f"{each.dtype.name}{list(each.shape)}" for each in self._arrays)
        listed = [kind if count == 1 else f"{count} x {kind}" for kind, count in counts.items()]
        return ", ".join(listed[:12] + ["..."] * (len(listed) > 12)) or "nothing"

    def flatten(self) -> list[HostArray]:
        """Waits for the values."""
        for array in self._arrays:
            if isinstance(array, jax.Array):
                array.copy_to_host_async()
        flat = [to_host(array).reshape(-1) for array in self._arrays]
        return [
            flat[group[0]] if len(group) == 1 else np.concatenate([flat[each] for each in group])
            for group in self._layout.groups
        ]

    def unflatten(self, totals: Sequence[HostArray]) -> Any:
        results: list[Any] = [None] * len(self._arrays)
        for group, indices, unpack in self._layout.unpackers:
            for index, result in zip(indices, unpack(totals[group]), strict=True):
                results[index] = result
        return jax.tree.unflatten(self._structure, results)


class _Slot(NamedTuple):
    """A leaf, less its values."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    in_numpy: bool
    committed: bool
    sharding: Any

    @property
    def home(self) -> object:
        """One jitted function can make all the leaves that share this."""
        return self.in_numpy, self.committed, getattr(self.sharding, "mesh", self.sharding)


class _Layout:
    """Worked out once for each kind of tree, since a step sums the same as the one before."""

    def __init__(self, structure: Any, slots: tuple[_Slot, ...], mean: bool) -> None:
        # Unlike a treedef's text, the names hold no memory addresses.
        names = leaf_names(structure.unflatten(range(len(slots))))
        said = (mean, names, [(slot.dtype.name, slot.shape) for slot in slots])
        self.digest = hashlib.blake2b(repr(said).encode(), digest_size=16).digest()
        groups: dict[object, list[int]] = {}
        for index, slot in enumerate(slots):
            small = math.prod(slot.shape) * slot.dtype.itemsize < _PACK_BELOW_BYTES
            groups.setdefault(slot.dtype.name if small else index, []).append(index)
        self.groups = list(groups.values())
        self.unpackers: list[tuple[int, list[int], _Unpack]] = []
        for number, group in enumerate(self.groups):
            sizes = [math.prod(slots[index].shape) for index in group]
            offsets = dict(zip(group, accumulate(sizes, initial=0), strict=False))
            homes: dict[object, list[int]] = {}
            for index in group:
                homes.setdefault(slots[index].home, []).append(index)
            for indices in homes.values():
                unpack = _unpacker([(offsets[index], slots[index]) for index in indices])
                self.unpackers.append((number, indices, unpack))


_layout = lru_cache(maxsize=64)(_Layout)


def _unpacker(places: list[tuple[int, _Slot]]) -> _Unpack:
    def cut(total: Any) -> list[Any]:
        return [total[at : at + math.prod(slot.shape)].reshape(slot.shape) for at, slot in places]

    first = places[0][1]
    if first.in_numpy:
        return lambda total: [each[()] for each in cut(total)]
    if len(places) == 1:
        return lambda total: [place(cut(total)[0], first.sharding, first.committed)]
    # One transfer and one dispatch, where device_put would take one of each for every leaf.
    if first.committed:
        return jax.jit(cut, out_shardings=[slot.sharding for _, slot in places])
    jitted: _Unpack = jax.jit(cut)

    def unpack(total: HostArray) -> Sequence[Any]:
        with on_device_of(first.sharding):
            return jitted(total)

    return unpack


def _slot(given: Any, array: Any) -> _Slot:
    if isinstance(given, jax.Array):
        return _Slot(array.dtype, array.shape, False, given.committed, given.sharding)
    native = array.dtype if array.dtype.isnative else array.dtype.newbyteorder()
    return _Slot(native, array.shape, isinstance(given, np.ndarray | np.generic), False, None)


def _problem(value: Any) -> str | None:
    if isinstance(value, jax.core.Tracer):
        return "it is being traced; call step.sum between your jitted functions, not inside one"
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        if _is_number(value.dtype):
            return None
        return f"its dtype is {value.dtype}; give numbers"
    return None if type(value) in (int, float, complex) else f"it is {value!r:.60}; give numbers"


@cache
def _is_number(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.number))


def _as_array(value: Any, mean: bool) -> Any:
    """A Python number gets JAX's dtype, to match the members that have added arrays to theirs."""
    if not isinstance(value, jax.Array | np.ndarray | np.generic):
        value = np.asarray(value, jax.dtypes.canonicalize_dtype(type(value)))
    if mean and jnp.issubdtype(value.dtype, jnp.integer):
        return value.astype(jax.dtypes.canonicalize_dtype(float))
    return value
