"""Cuts the parameters into fragments, and lays a fragment's leaves out in rows."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from coordsvc_client.jax._arrays.leaves import HostArray
from coordsvc_client.jax._arrays.shards import to_host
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


class Rows:
    """Each leaf begins a row, since the sizes of two leaves' values may be far apart.

    A leaf leaves its devices when it is first read, so the link need not wait for all of them.
    """

    def __init__(self, leaves: Sequence[Any]) -> None:
        self._leaves = list(leaves)
        self._starts = [*accumulate(map(_row_count, leaves), initial=0)]

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, piece: slice) -> HostArray:
        rows = np.zeros((piece.stop - piece.start, ROW), np.float32)
        first = bisect_right(self._starts, piece.start) - 1
        for index in range(first, bisect_left(self._starts, piece.stop)):
            self._leaves[index] = flat = to_host(self._leaves[index]).reshape(-1)
            offset = (self._starts[index] - piece.start) * ROW
            part = flat[max(0, -offset) : rows.size - offset]
            rows.reshape(-1)[max(0, offset) :][: part.size] = part
        return rows


def from_rows(rows: HostArray, like: Sequence[Any]) -> Iterator[HostArray]:
    """Views, in the shapes of those leaves."""
    for leaf in like:
        yield rows.reshape(-1)[: leaf.size].reshape(leaf.shape)
        rows = rows[_row_count(leaf) :]


def _row_count(leaf: Any) -> int:
    return int(-(-leaf.size // ROW))
