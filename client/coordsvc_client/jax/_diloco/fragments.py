"""Cuts the parameters into fragments, and lays a fragment's leaves out in rows."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from coordsvc_client.jax._arrays.leaves import HostArray
from coordsvc_client.jax._arrays.shards import read_ahead
from coordsvc_client.jax._diloco.codecs import ROW


def cut(sizes: Sequence[int], count: int) -> list[slice]:
    """Into runs of at least one leaf, each as near as may be to an equal share of what is left."""
    runs, start = [], 0
    for left in range(count, 1, -1):
        share, stop, size = sum(sizes[start:]) / left, start + 1, sizes[start]
        while stop <= len(sizes) - left and size + sizes[stop] / 2 < share:
            stop, size = stop + 1, size + sizes[stop]
        runs.append(slice(start, start := stop))
    return [*runs, slice(start, len(sizes))]


def to_rows(leaves: Sequence[Any]) -> HostArray:
    """Each leaf begins a row, since the sizes of two leaves' values may be far apart."""
    rows = np.zeros((sum(map(_row_count, leaves)), ROW), np.float32)
    for place, slabs in zip(from_rows(rows, leaves), read_ahead(leaves), strict=True):
        rest = place.reshape(-1)
        for slab in slabs:
            rest[: slab.size], rest = slab.reshape(-1), rest[slab.size :]
    return rows


def from_rows(rows: HostArray, like: Sequence[Any]) -> Iterator[HostArray]:
    """Views, in the shapes of those leaves."""
    for leaf in like:
        yield rows.reshape(-1)[: leaf.size].reshape(leaf.shape)
        rows = rows[_row_count(leaf) :]


def _row_count(leaf: Any) -> int:
    return int(-(-leaf.size // ROW))
