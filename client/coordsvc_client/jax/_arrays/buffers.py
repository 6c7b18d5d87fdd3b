"""Memory for totals. New memory costs a page fault for each page, so it is used again."""

import weakref
from collections import defaultdict

import numpy as np

from coordsvc_client.jax._arrays.leaves import HostArray, empty

_WORTH_KEEPING_BYTES = 1 << 20


class Buffers:
    def __init__(self) -> None:
        self._freed: defaultdict[int, list[HostArray]] = defaultdict(list)
        self._freed_earlier: defaultdict[int, list[HostArray]] = defaultdict(list)

    def take(self, count: int, dtype: np.dtype[np.generic]) -> HostArray:
        """Its memory comes back when nothing refers to it any more, JAX included."""
        size = count * dtype.itemsize
        if size < _WORTH_KEEPING_BYTES:
            return empty((count,), dtype)
        # The latest first, so that a spare one stays unused and is let go.
        free = self._freed[size] or self._freed_earlier[size]
        memory = free.pop() if free else empty((size,), np.uint8)
        # Views refer to this array, and not to what is behind it, since a memoryview lies between.
        lease = np.frombuffer(memory.data, np.uint8)
        weakref.finalize(lease, _give_back, weakref.ref(self), memory).atexit = False
        return lease.view(dtype)

    def sweep(self) -> None:
        """Lets go of what has been lying unused since the last sweep."""
        self._freed_earlier, self._freed = self._freed, defaultdict(list)


def _give_back(owner: weakref.ref[Buffers], memory: HostArray) -> None:
    if (buffers := owner()) is not None:
        buffers._freed[memory.nbytes].append(memory)
