"""Lays a pytree out as flat arrays for the ring, and puts the totals back."""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import cache, lru_cache
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from coordsvc_client import InvalidRequest
from coordsvc_client.jax._arrays.leaves import HostArray, check_readable, is_offloaded, leaf_name
from coordsvc_client.jax._arrays.settings import own_settings
from coordsvc_client.jax._arrays.shards import Flat, on_device_of, packed, place, read_ahead
from coordsvc_client.jax._arrays.snapshot import leaf_names

# Below this, copying a leaf into a shared buffer costs less than sending it by itself.
_PACK_BELOW_BYTES = 1 << 18
# Small leaves go to and from their device this many a dispatch. XLA's time to compile grows faster
# than the number of arguments, and batches that look alike share one compilation.
_BATCH = 128
_JOIN_ON_DEVICE_FROM = 8
_PYTHON_NUMBERS = (bool, int, float, complex)

_Mean = np.dtype[Any] | None
"""The dtype of a mean of integers. None for a sum."""
_Unpack = Callable[[HostArray], Sequence[Any]]
_Signature = tuple[type, np.dtype[Any], tuple[int, ...], bool, Any]
"""Of a leaf as it was given: its kind, dtype and shape, whether it is committed, and where."""


class Summands:
    def __init__(self, tree: Any, *, mean: bool) -> None:
        given, self._structure = jax.tree.flatten(tree)
        try:
            signatures = tuple(map(_signature, given))
        except _NoNumber as problem:
            index = next(at for at, each in enumerate(given) if each is problem.args[0])
            name = leaf_names(tree)[index]
            raise InvalidRequest(f"cannot sum the leaf {name!r}: {problem}") from None
        mean_dtype = jax.dtypes.canonicalize_dtype(float) if mean else None
        self._layout = layout = _layout(self._structure, signatures, mean_dtype)
        for index in layout.converted:
            try:
                given[index] = _as_array(given[index], layout.slots[index].dtype)
            except OverflowError:
                raise InvalidRequest(
                    f"cannot sum the leaf {leaf_names(tree)[index]!r}: it is too large for JAX's "
                    f"{layout.slots[index].dtype}; give it as np.int64 or np.float64"
                ) from None
        self._results = list(given)
        """Leaves of float0 are their own totals."""
        self._delivered = 0
        self._arrays = given
        self.digest = layout.digest

    def __str__(self) -> str:
        counts = Counter(f"{each.dtype.name}{list(each.shape)}" for each in self._arrays)
        listed = [kind if count == 1 else f"{count} x {kind}" for kind, count in counts.items()]
        return ", ".join(listed[:12] + ["..."] * (len(listed) > 12)) or "nothing"

    @property
    def lends_totals(self) -> bool:
        """Some results are NumPy's views of the totals, which the program may write to."""
        return any(slot.in_numpy for slot in self._layout.slots)

    def flatten(self) -> Iterator[Flat]:
        """Waits until the values are computed. They come to the host as they are asked for."""
        arrays, layout = self._arrays, self._layout

        def join(run: list[int]) -> Any:
            return _join([arrays[at] for at in run]) if run[1:] else arrays[run[0]]

        with own_settings() if layout.joins else nullcontext():
            packs = {group: [packed([*map(join, runs)])] for group, runs in layout.runs.items()}
        large = [arrays[index] for index in layout.large]
        downloads = read_ahead(jax.block_until_ready(large) if large else ())
        return (
            Flat(packs.pop(group, []) or [slab.reshape(-1) for slab in next(downloads)])
            for group in range(len(layout.unpackers))
        )

    def deliver(self, totals: Sequence[HostArray]) -> None:
        """Sets the first totals on their way to the devices, while the ring works on the rest."""
        with own_settings():
            for group in range(self._delivered, len(totals)):
                for indices, unpack in self._layout.unpackers[group]:
                    for index, result in zip(indices, unpack(totals[group]), strict=True):
                        self._results[index] = result
        self._delivered = len(totals)

    def unflatten(self, totals: Sequence[HostArray]) -> Any:
        self.deliver(totals)
        return jax.tree.unflatten(self._structure, self._results)


class _Slot(NamedTuple):
    """A leaf, less its values."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    in_numpy: bool
    committed: bool
    sharding: Any

    @property
    def place(self) -> tuple[Any, bool]:
        return self.sharding, self.committed

    @property
    def home(self) -> object:
        """One jitted function can make all the leaves that share this."""
        return self.in_numpy, self.committed, getattr(self.sharding, "mesh", self.sharding)


class _Layout:
    """Worked out once for each kind of tree, since a step sums the same as the one before.

    What goes around the ring depends only on dtypes and shapes, and not on where leaves are.
    """

    def __init__(self, structure: Any, signatures: tuple[_Signature, ...], mean: _Mean) -> None:
        # Unlike a treedef's text, the names hold no memory addresses.
        names = leaf_names(outline := structure.unflatten(range(len(signatures))))
        for path, node in jax.tree.leaves_with_path(outline, is_leaf=_is_sparse):
            if _is_sparse(node):
                raise InvalidRequest(
                    f"cannot sum the leaf {leaf_name(path)!r}: it is sparse, so its indices would "
                    "be added up too; give its .todense()"
                )
        for name, (*_, sharding) in zip(names, signatures, strict=True):
            if sharding is not None:
                check_readable(name, sharding)
        self.slots = slots = [_slot(each, mean) for each in signatures]
        self.converted = [
            index
            for index, (kind, dtype, *_) in enumerate(signatures)
            if kind is not jax.Array or dtype != slots[index].dtype
        ]
        said = (mean is not None, names, [(slot.dtype.name, slot.shape) for slot in slots])
        self.digest = hashlib.blake2b(repr(said).encode(), digest_size=16).digest()
        groups: dict[object, list[int]] = {}
        # By shape, so that the batches look alike.
        for index, slot in sorted(enumerate(slots), key=lambda each: each[1].shape):
            small = math.prod(slot.shape) * slot.dtype.itemsize < _PACK_BELOW_BYTES
            if slot.dtype != jax.dtypes.float0:
                groups.setdefault(slot.dtype if small else index, []).append(index)
        self.large = [key for key in groups if isinstance(key, int)]
        self.runs = {
            number: list(self._runs(group))
            for number, (key, group) in enumerate(groups.items())
            if not isinstance(key, int)
        }
        """For each array of small leaves, those, cut into the runs that are joined on a device."""
        self.joins = any(run[1:] for runs in self.runs.values() for run in runs)
        self.unpackers = [list(self._unpackers(group)) for group in groups.values()]

    def _runs(self, group: list[int]) -> Iterator[list[int]]:
        for (sharding, _), alike in groupby(group, lambda at: self.slots[at].place):
            joinable = sharding and len(sharding.device_set) == 1 and not is_offloaded(sharding)
            for batch in _batches(list(alike)):
                # XLA ends the process when it is to join some of the types narrower than a byte.
                wide = self.slots[batch[0]].dtype.itemsize > 1
                if joinable and wide and len(batch) >= _JOIN_ON_DEVICE_FROM:
                    yield batch
                else:
                    yield from ([index] for index in batch)

    def _unpackers(self, group: list[int]) -> Iterator[tuple[list[int], _Unpack]]:
        sizes = [math.prod(self.slots[index].shape) for index in group]
        offsets = dict(zip(group, accumulate(sizes, initial=0), strict=False))
        homes: dict[object, list[int]] = {}
        for index in group:
            slot = self.slots[index]
            alone = slot.committed and is_offloaded(slot.sharding)
            homes.setdefault(index if alone else slot.home, []).append(index)
        for indices in homes.values():
            for batch in _batches(indices):
                yield batch, _unpacker([(offsets[index], self.slots[index]) for index in batch])


_layout = lru_cache(maxsize=64)(_Layout)


def _batches(indices: list[int]) -> Iterator[list[int]]:
    return (indices[start : start + _BATCH] for start in range(0, len(indices), _BATCH))


@jax.jit
def _join(arrays: list[jax.Array]) -> jax.Array:
    return jnp.concatenate([each.reshape(-1) for each in arrays])


@lru_cache(maxsize=256)
def _transfer(shardings: tuple[Any, ...] | None) -> Callable[[list[HostArray]], list[jax.Array]]:
    """It has no kernel to compile, and costs a tenth of `device_put` for each array."""
    options: dict[str, Any] = {"out_shardings": list(shardings)} if shardings else {}
    jitted: Callable[[list[HostArray]], list[jax.Array]] = jax.jit(lambda each: each, **options)
    return jitted


def _unpacker(places: list[tuple[int, _Slot]]) -> _Unpack:
    cuts = [(slice(at, at + math.prod(slot.shape)), slot.shape) for at, slot in places]

    def cut(total: HostArray) -> list[HostArray]:
        return [total[where].reshape(shape) for where, shape in cuts]

    first = places[0][1]
    if first.in_numpy:
        return lambda total: [each[()] for each in cut(total)]
    if len(places) == 1:
        return lambda total: [place(cut(total)[0], first.sharding, first.committed)]
    transfer = _transfer(tuple(slot.sharding for _, slot in places) if first.committed else None)

    def unpack(total: HostArray) -> Sequence[Any]:
        with on_device_of(None if first.committed else first.sharding):
            return transfer(cut(total))

    return unpack


def _signature(value: Any) -> _Signature:
    """Raises `_NoNumber`. It runs for every leaf of every sum, so it does the least it can."""
    kind = _kind_of(value.__class__)
    if kind is jax.Array and _is_number(value.dtype):
        return kind, value.dtype, value.shape, value.committed, value.sharding
    if kind is np.ndarray and _is_number(value.dtype):
        return kind, value.dtype, value.shape, False, None
    if kind in _PYTHON_NUMBERS:
        # JAX's dtype, to match the members that have added arrays to their numbers.
        return kind, jax.dtypes.canonicalize_dtype(kind), (), False, None
    raise _NoNumber(value)


def _slot(signature: _Signature, mean: _Mean) -> _Slot:
    kind, dtype, shape, committed, sharding = signature
    if dtype == np.bool_:
        dtype = np.dtype(np.int32)  # They are counted, as by psum.
    if mean is not None and jnp.issubdtype(dtype, jnp.integer):
        dtype = mean
    native = dtype if dtype.isnative else dtype.newbyteorder()
    return _Slot(native, shape, kind is np.ndarray, committed, sharding)


class _NoNumber(Exception):
    def __str__(self) -> str:
        [value] = self.args
        if isinstance(value, jax.core.Tracer):
            return "it is being traced; call step.sum between your jitted functions, not inside one"
        if hasattr(value, "mask"):
            return "its mask would be lost; give its .filled(0)"
        if isinstance(value, jax.Array | np.ndarray | np.generic):
            return f"its dtype is {value.dtype}; give numbers"
        return f"it is {value!r:.60}; give numbers"


@cache
def _kind_of(cls: type) -> type:
    if issubclass(cls, np.ndarray | np.generic) and not hasattr(cls, "mask"):
        return np.ndarray
    if issubclass(cls, _PYTHON_NUMBERS):
        return next(each for each in _PYTHON_NUMBERS if issubclass(cls, each))
    return jax.Array if issubclass(cls, jax.Array) and not issubclass(cls, jax.core.Tracer) else cls


@cache
def _is_number(dtype: Any) -> bool:
    """The gradient of an integer has the dtype float0, and no bytes."""
    return bool(jnp.issubdtype(dtype, jnp.number)) or dtype in (np.bool_, jax.dtypes.float0)


def _is_sparse(node: Any) -> bool:
    return type(node).__module__.startswith("jax.experimental.sparse")


def _as_array(value: Any, dtype: np.dtype[Any]) -> Any:
    if not isinstance(value, jax.Array):
        return np.asarray(value, dtype)
    with own_settings():
        return value.astype(dtype)
