"""Arrays that span a group's processes, and the pieces of them that this one is to handle.

A *box* is a shard's place in its array. A *piece* is an array on one device, so all that moves and
hashes whole arrays takes pieces as they are, and no other process has a part in that.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import jax
import numpy as np

from coordsvc_client.jax._arrays.leaves import WIDE_DTYPES, is_key, is_offloaded, weakly_typed
from coordsvc_client.jax._arrays.settings import own_settings

Box = tuple[tuple[int, int], ...]
WHOLE = "whole in each process"

# Below this, sending a replica from each process costs less than gathering it afterwards.
_DIVIDED_FROM_BYTES = 1 << 16


def spans(value: Any) -> bool:
    sharding = getattr(value, "sharding", None)
    return sharding is not None and not sharding.is_fully_addressable


def box_of(index: Sequence[slice], shape: Sequence[int]) -> Box:
    """The index of a shard of keys also covers the axes of their data."""
    return tuple(each.indices(length)[:2] for each, length in zip(index, shape, strict=False))


def own_boxes(sharding: Any, shape: tuple[int, ...]) -> dict[Box, list[Any]]:
    """In order, each with this process's devices that hold it."""
    found: dict[Box, list[Any]] = {}
    for device, index in sharding.addressable_devices_indices_map(shape).items():
        found.setdefault(box_of(index, shape), []).append(device)
    return dict(sorted(found.items()))


def assembled(
    shape: tuple[int, ...], sharding: Any, pieces: Mapping[Box, Any], boxes: Mapping[Box, list[Any]]
) -> Any:
    """It involves no other process."""
    kind, first = sharding.memory_kind, next(iter(pieces.values()))
    if getattr(first, "weak_type", False) and sharding.is_fully_replicated:
        # Assembling would make it strong. `jit` takes an uncommitted array for a replicated one.
        with jax.enable_x64(first.dtype.name in WIDE_DTYPES):
            return weakly_typed(np.asarray(first))
    shards = [
        jax.device_put(pieces[box], jax.sharding.SingleDeviceSharding(device, memory_kind=kind))
        for box, devices in boxes.items()
        for device in devices
    ]
    return jax.make_array_from_single_device_arrays(shape, sharding, shards)


def layout_of(value: Any) -> str:
    """For people, and the same for two groups if and only if their processes can exchange it."""
    return _cut_of(value, divide=True).layout if spans(value) else WHOLE


class Pieces:
    """Takes the values apart, and puts together others that lie as they did."""

    def __init__(self, values: Sequence[Any], names: Sequence[str], *, divide: bool) -> None:
        """With `divide`, processes that hold the same shard each take a part of it."""
        self._cuts = [_cut_of(each, divide=divide) if spans(each) else None for each in values]
        self._tree: list[dict[str, Any]] = []
        self.owners: list[int] = []
        """The index of each piece's value."""
        with own_settings():
            for index, (name, value, cut) in enumerate(zip(names, values, self._cuts, strict=True)):
                for place, piece in cut.pieces(value) if cut else [("", value)]:
                    self._tree.append({name + place: piece})
                    self.owners.append(index)

    def take(self) -> list[dict[str, Any]]:
        """A tree whose names say where each piece lies. It is not kept here."""
        tree, self._tree = self._tree, []
        return tree

    def joined(self, pieces: Sequence[Any]) -> list[Any]:
        """If any were divided, this is a collective, which all the group must enter."""
        rest = iter(pieces)
        with own_settings():
            values = [cut.assembled(rest) if cut else next(rest) for cut in self._cuts]
            homes = {at: x.home for at, x in enumerate(self._cuts) if x and x.sharding != x.home}
            gathered = jax.device_put([values[at] for at in homes], list(homes.values()))
        for at, value in zip(homes, gathered, strict=True):
            values[at] = value
        return values


@dataclass(frozen=True)
class _Cut:
    shape: tuple[int, ...]
    home: Any
    """The array's sharding."""
    sharding: Any
    """That of the pieces, each of which lies within the array's own shard on its device."""
    boxes: dict[Box, list[Any]]
    layout: str

    def pieces(self, value: jax.Array) -> list[tuple[str, Any]]:
        shards, found = {each.device: each for each in value.addressable_shards}, []
        for box, (device, *_) in self.boxes.items():
            piece, held = shards[device].data, box_of(shards[device].index, self.shape)
            if box != held:
                within = [(a - at, b - at) for (a, b), (at, _) in zip(box, held, strict=True)]
                piece = jax.lax.slice(piece, *zip(*within, strict=True))
            found.append(("" if self.layout == WHOLE else _show(box), piece))
        return found

    def assembled(self, rest: Any) -> Any:
        return assembled(self.shape, self.sharding, {x: next(rest) for x in self.boxes}, self.boxes)


def _cut_of(value: Any, *, divide: bool) -> _Cut:
    large = not is_key(value) and value.size * value.dtype.itemsize >= _DIVIDED_FROM_BYTES
    return _cut(value.shape, value.sharding, divide and large)


@lru_cache(maxsize=4096)
def _cut(shape: tuple[int, ...], home: Any, divide: bool) -> _Cut:
    sharding = _divided(shape, home) if divide else home
    layout = WHOLE
    if not sharding.is_fully_replicated:
        places = [_places(each, shape) for each in (home, sharding)]
        first = [_show(box) for process, box in places[0] if process == 0]
        mark = hashlib.blake2b(repr(places).encode(), digest_size=3).hexdigest()
        shown = ", ".join(first[:2] + ["..."] * (len(first) > 2))
        layout = f"shards of which rank 0 has {shown} (layout {mark})"
    return _Cut(shape, home, sharding, own_boxes(sharding, shape), layout)


def _divided(shape: tuple[int, ...], sharding: Any) -> Any:
    """Also shards it over each axis of the mesh along which processes hold the same, if it can."""
    if not isinstance(sharding, jax.NamedSharding) or is_offloaded(sharding):
        return sharding
    mesh: Any = sharding.mesh
    entries = [*sharding.spec, *[None] * (len(shape) - len(sharding.spec))]
    spec = [() if x is None else x if isinstance(x, tuple) else (x,) for x in entries]
    lengths, changed = list(sharding.shard_shape(shape)), False
    processes = np.vectorize(lambda device: device.process_index)(mesh.devices)
    for axis, (name, size) in enumerate(mesh.shape.items()):
        is_free = not any(name in each for each in spec) and np.ptp(processes, axis=axis).any()
        fitting = [at for at, length in enumerate(lengths) if length % size == 0]
        if is_free and fitting:
            spec[fitting[0]] += (name,)
            lengths[fitting[0]], changed = lengths[fitting[0]] // size, True
    return sharding.update(spec=jax.P(*(each or None for each in spec))) if changed else sharding


def _places(sharding: Any, shape: tuple[int, ...]) -> list[tuple[int, Box]]:
    indices = sharding.devices_indices_map(shape)
    return sorted({(device.process_index, box_of(at, shape)) for device, at in indices.items()})


def _show(box: Box) -> str:
    return f"[{', '.join(f'{start}:{stop}' for start, stop in box)}]"
