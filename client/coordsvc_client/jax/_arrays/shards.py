"""Moves an array between its devices and host memory, shard by shard.

Workers may shard an array differently, so its bytes travel in row-major order. A *slab* is a run of
whole rows that no shard reaches out of. The host holds one slab at a time, and reads a shard that
is on several devices once. The ring and the copy read some way ahead, to keep an accelerator busy.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from coordsvc_client import InvalidRequest
from coordsvc_client.jax._arrays.aliasing import note_private
from coordsvc_client.jax._arrays.leaves import (
    WIDE_DTYPES,
    HostArray,
    Leaf,
    empty,
    is_key,
    on_cpu,
    weakly_typed,
)
from coordsvc_client.jax._arrays.settings import own_settings
from coordsvc_client.jax._arrays.spanning import Box, assembled, own_boxes, spans

_READ_AHEAD_BYTES = 128 << 20

_Index = tuple[slice, ...]


class Flat:
    """An array's elements in row-major order, in pieces that have not been copied together."""

    def __init__(self, pieces: Sequence[HostArray]) -> None:
        self.pieces = pieces
        self.dtype = pieces[0].dtype
        self.size = sum(each.size for each in pieces)

    @classmethod
    def of(cls, value: Any) -> "Flat":
        return cls([each.reshape(-1) for each in slabs(value)])

    def part(self, start: int, stop: int) -> "Flat":
        """Some elements, at least one."""
        pieces = []
        for piece in self.pieces:
            if start < piece.size and stop > 0:
                pieces.append(piece[max(start, 0) : stop])
            start, stop = start - piece.size, stop - piece.size
        return Flat(pieces)

    def whole(self) -> HostArray:
        return self.pieces[0] if len(self.pieces) == 1 else np.concatenate(self.pieces)


def row_count(shape: tuple[int, ...]) -> int:
    return shape[0] if shape else 1


def slabs(value: Any) -> Iterator[HostArray]:
    """At least one. Waits for the value. On the CPU, a shard of whole rows is not copied."""
    return _Download(value).slabs()


def own_slabs(value: Any) -> Iterator[HostArray]:
    """`slabs`, or if it spans processes, the shards that this one has."""
    for each in [x.data for x in value.addressable_shards] if spans(value) else [value]:
        yield from slabs(each)


def packed(small: Sequence[Any]) -> HostArray:
    """All their elements, in one array. For these, time matters and host copies do not."""
    with jax.transfer_guard_device_to_host("allow"):
        for value in small:
            if isinstance(value, jax.Array) and not on_cpu(value):
                value.copy_to_host_async()
        return np.concatenate([np.asarray(each).reshape(-1) for each in small])


def read_ahead(values: Iterable[Any]) -> Iterator[Iterator[HostArray]]:
    """The slabs of each. An accelerator sends the next values while the caller works on one."""
    started: deque[_Download] = deque()
    ahead = 0
    for value in values:
        started.append(_Download(value))
        ahead += started[-1].start()
        while started and (not ahead or ahead - started[0].started_bytes >= _READ_AHEAD_BYTES):
            ahead -= started[0].started_bytes
            yield started.popleft().slabs()
    while started:
        yield started.popleft().slabs()


class _Download:
    """JAX keeps a host copy for as long as the array that it was read from.

    So an accelerator's memory is read through arrays of our own, which share its buffers.
    """

    def __init__(self, value: Any) -> None:
        self.started_bytes = 0
        self._transfers = isinstance(value, jax.Array) and not on_cpu(value)
        value = jax.random.key_data(value) if is_key(value) else value
        self._slabs: deque[tuple[tuple[int, ...], list[tuple[Any, _Index]]]] = deque()
        """The shape of each that is still to be read, and its parts, with their places in it."""
        if not isinstance(value, jax.Array) or not value.size:
            self._transfers = False
            self._slabs.append(((), [(value, ())]))
        elif value.is_fully_replicated:
            whole = _alias(value.addressable_data(0)) if self._transfers else value
            self._slabs.append(((), [(whole, ())]))
        else:
            shards = [(_alias(each.data), each.index) for each in _distinct_shards(value)]
            for rows, parts in _by_rows(shards, value.shape):
                self._slabs.append(((len(rows), *value.shape[1:]), parts))

    def start(self) -> int:
        """Returns the number of bytes that it has set on their way."""
        if self._transfers:
            with jax.transfer_guard_device_to_host("allow"):
                for part, _ in (each for _, parts in self._slabs for each in parts):
                    part.copy_to_host_async()
                    self.started_bytes += part.nbytes
        return self.started_bytes

    def slabs(self) -> Iterator[HostArray]:
        while self._slabs:
            yield self._read(*self._slabs.popleft())

    @staticmethod
    def _read(shape: tuple[int, ...], parts: list[tuple[Any, _Index]]) -> HostArray:
        with jax.transfer_guard_device_to_host("allow"):
            first = np.asarray(parts[0][0])
            if len(parts) == 1:
                return np.asarray(first, None if first.dtype.isnative else first.dtype.name, "C")
            slab = np.empty(shape, first.dtype)
            for part, within in parts:
                slab[within] = part
            return slab


def _alias(shard: jax.Array) -> jax.Array:
    return jax.make_array_from_single_device_arrays(shard.shape, shard.sharding, [shard])


def to_host(value: Any) -> HostArray:
    """All of it, in one array."""
    return joined(slabs(value))


def joined(pieces: Iterable[HostArray]) -> HostArray:
    first, *rest = pieces
    return np.concatenate([first, *rest]) if rest else first


def from_host(
    leaf: Leaf,
    read: Callable[[range], HostArray],
    like: Any,
    read_box: Callable[[Box], HostArray] | None = None,
) -> Any:
    """The array that `leaf` describes, on the devices of `like`. `read` gives some of its rows.

    If `like` spans processes, only this one's shards are read, and by `read_box` if that is given.
    """

    def read_all() -> HostArray:
        rows = range(row_count(leaf.shape))
        return read(rows) if leaf.has_data else empty(leaf.shape, leaf.dtype)

    if leaf.kind.startswith("numpy"):
        return read_all() if leaf.kind == "numpy" else read_all()[()]
    wide = leaf.dtype in WIDE_DTYPES
    # The program may have turned 64 bits on for its own thread alone.
    held = isinstance(like, jax.Array) and like.dtype == leaf.dtype
    if not held and jax.dtypes.canonicalize_dtype(leaf.dtype) != jnp.dtype(leaf.dtype):
        raise InvalidRequest(
            f"the leaf {leaf.name!r} is {leaf}, which JAX would cut to 32 bits here; "
            "set JAX_ENABLE_X64=1 for every worker"
        )
    sharding = getattr(like, "sharding", None)
    committed = like.committed if isinstance(like, jax.Array) else sharding is not None
    try:
        with own_settings(x64=wide):
            if spans(like):
                value = _own_shards(leaf, sharding, read_box or partial(box_in_rows, leaf, read))
            elif (
                sharding and not sharding.is_fully_replicated and leaf.has_data and not leaf.detail
            ):
                value = _assemble(leaf.shape, sharding, read)
            else:
                value = _to_jax(leaf, read_all(), sharding, committed)
        # Waiting lets go of the host's copy, so that they do not pile up.
        return jax.block_until_ready(value)
    except jax.errors.JaxRuntimeError as error:
        if not str(error).startswith("INVALID_ARGUMENT"):
            raise
        raise InvalidRequest(
            f"the leaf {leaf.name!r} is {leaf}, which JAX cannot hold here ({error}); "
            "give every worker the same release of JAX, and the same kind of device"
        ) from None


def place(data: Any, sharding: Any, committed: bool) -> Any:
    """An array that was not committed to its device must stay so, or a step would compile again."""
    if committed:
        return note_private(jax.device_put(data, sharding))
    with on_device_of(sharding):
        return note_private(jax.device_put(data))


def on_device_of(sharding: Any) -> AbstractContextManager[object]:
    """Where uncommitted arrays are made. JAX's own default does not reach our threads."""
    if sharding is None:
        return nullcontext()
    chosen: AbstractContextManager[object] = jax.default_device(next(iter(sharding.device_set)))
    return chosen


def with_devices(value: Any) -> Any:
    """`jax.eval_shape` gives a sharding no devices, so it gets those of this thread's mesh."""
    if not isinstance(value, jax.ShapeDtypeStruct):
        return value
    sharding = value.sharding
    if isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        mesh = jax.sharding.get_mesh()
        known = not mesh.empty and mesh.shape_tuple == sharding.mesh.shape_tuple
        sharding = jax.NamedSharding(mesh, sharding.spec) if known else None
    return jax.ShapeDtypeStruct(
        value.shape, value.dtype, sharding=sharding, weak_type=value.weak_type
    )


def _distinct_shards(value: jax.Array) -> list[jax.Shard]:
    return [each for each in value.addressable_shards if each.replica_id == 0]


def _by_rows(
    indexed: Iterable[tuple[Any, _Index]], shape: tuple[int, ...]
) -> list[tuple[range, list[tuple[Any, _Index]]]]:
    """Each slab's rows, in order, and the items that lie in it, with their indices within it."""
    found: dict[range, list[tuple[Any, _Index]]] = {}
    for item, (rows, *rest) in indexed:
        found.setdefault(range(shape[0])[rows], []).append((item, (slice(None), *rest)))
    return sorted(found.items(), key=lambda each: each[0].start)


def _assemble(shape: tuple[int, ...], sharding: Any, read: Callable[[range], HostArray]) -> Any:
    shards: list[jax.Array] = []
    for rows, places in _by_rows(sharding.addressable_devices_indices_map(shape).items(), shape):
        slab = read(rows)
        meshes = (jax.sharding.Mesh([device], "only") for device, _ in places)
        homes = [jax.NamedSharding(e, jax.P(), memory_kind=sharding.memory_kind) for e in meshes]
        shards += jax.block_until_ready(jax.device_put([slab[at] for _, at in places], homes))
    return jax.make_array_from_single_device_arrays(shape, sharding, shards)


def box_in_rows(leaf: Leaf, read: Callable[[range], HostArray], box: Box) -> HostArray:
    rows = read(range(*box[0]) if box else range(1))
    columns = [slice(*each) for each in box[1:]]
    return np.ascontiguousarray(rows[:, *columns]) if columns else rows


def _own_shards(leaf: Leaf, sharding: Any, read_box: Callable[[Box], HostArray]) -> Any:
    boxes, pieces = own_boxes(sharding, leaf.shape), {}
    for box, (device, *_) in boxes.items():
        shape = tuple(stop - start for start, stop in box)
        data = read_box(box) if leaf.has_data else empty(shape, leaf.dtype)
        piece = weakly_typed(data) if leaf.detail == "weak" else data
        pieces[box] = jax.block_until_ready(jax.device_put(piece, device))
    value = assembled(leaf.shape, sharding, pieces, boxes)
    return jax.random.wrap_key_data(value, impl=leaf.detail) if leaf.kind == "key" else value


def _to_jax(leaf: Leaf, data: HostArray, sharding: Any, committed: bool) -> Any:
    value: Any = data
    with on_device_of(None if committed else sharding):
        if leaf.kind == "key":
            value = jax.random.wrap_key_data(jnp.asarray(data), impl=leaf.detail)
        elif leaf.detail:
            value = weakly_typed(data)
    return place(value, sharding, committed)
