"""Holds a state in host memory, so that the devices never need room for two."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax

from coordsvc_client.jax._arrays.leaves import HostArray, Leaf
from coordsvc_client.jax._arrays.shards import row_count
from coordsvc_client.jax._arrays.sharing import PrivateSnapshot
from coordsvc_client.jax._arrays.snapshot import Snapshot, check_fit
from coordsvc_client.jax._arrays.spanning import Box


class Outline(Snapshot):
    """Says where a state's arrays lie, and holds none of them. What replaces it is `Parked`."""

    @classmethod
    def around(cls, state: Snapshot) -> "Outline":
        values = [*map(_abstract, state.values)]
        return cls(state.step, state.structure, values, initial_dtypes=state.initial_dtypes)

    @property
    def nbytes(self) -> int:
        arrays = (each for each in self.values if hasattr(each, "dtype"))
        return sum(each.size * each.dtype.itemsize for each in arrays)

    def replaced(
        self,
        step: int,
        leaves: Sequence[Leaf],
        origin: str,
        read: Callable[[int, range], HostArray],
        read_box: Callable[[int, Box], HostArray] | None = None,
    ) -> "Parked":
        check_fit(leaves, origin, self.leaves(), "this worker's state")
        values = [
            read(index, range(row_count(leaf.shape))) if leaf.has_data else None
            for index, leaf in enumerate(leaves)
        ]
        return Parked(step, self.structure, values, described=leaves, outline=self)


@dataclass(frozen=True)
class Parked(Snapshot):
    described: Sequence[Leaf] = field(kw_only=True)
    outline: Outline = field(kw_only=True)

    @classmethod
    def copy_of(cls, state: Snapshot) -> "Parked":
        copy, outline = PrivateSnapshot(state), Outline.around(state)
        return cls(copy.step, copy.structure, copy.values, described=copy.leaves(), outline=outline)

    def on_devices(self) -> Snapshot:
        def read(index: int, rows: range) -> HostArray:
            data: HostArray = self.values[index]
            return data[rows.start : rows.stop] if data.shape else data

        return Snapshot.replaced(self.outline, self.step, self.described, "the new state", read)


def _abstract(value: Any) -> Any:
    if not isinstance(value, jax.Array):
        return value
    sharding = value.sharding if value.committed else None
    return jax.ShapeDtypeStruct(value.shape, value.dtype, sharding=sharding)
