"""The frames that wait to go up, and the time at which they must. It does no I/O."""

import math
from collections import deque

from coordsvc_proto import limits, wire
from coordsvc_proto.checks import Invalid

FULL_BYTES = 1 << 20
"""Waiting for more saves nothing."""


class Batch:
    def __init__(self) -> None:
        self.due_at = math.inf
        self.size = 0
        self._entries: deque[bytes] = deque()

    def add(self, frame: bytes, due_at: float) -> None:
        entry = wire.batch_entry(frame)
        # A longer slot number may have taken it past the limit, which would end the shared stream.
        if len(entry) > limits.MAX_MESSAGE_BYTES:
            raise Invalid(
                f"a frame is over the limit MAX_MESSAGE_BYTES = {limits.MAX_MESSAGE_BYTES:,}; "
                "send a smaller one"
            )
        self._entries.append(entry)
        self.size += len(entry)
        self.due_at = min(self.due_at, -math.inf if self.size >= FULL_BYTES else due_at)

    def take(self) -> bytes:
        """One `ClientBatch`, in the order of adding. What does not fit in it stays due."""
        taken, room = [], limits.MAX_MESSAGE_BYTES
        while self._entries and len(self._entries[0]) <= room:
            taken.append(self._entries.popleft())
            room -= len(taken[-1])
        self.size -= limits.MAX_MESSAGE_BYTES - room
        if not self._entries:
            self.due_at = math.inf
        return b"".join(taken)
