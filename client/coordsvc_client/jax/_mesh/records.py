"""The totals of a committed step, for a joiner: a description in JSON, then the bytes."""

import json
import threading
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from coordsvc_client.jax._arrays.leaves import HostArray, bytes_of, empty
from coordsvc_client.jax._errors import StepAborted
from coordsvc_client.jax._mesh.links import Link, WaitLimit

_LEAST_BACKLOG_BYTES = 64 << 20
# Roughly Python's own, so that steps which sum next to nothing fill a backlog too.
_BYTES_AN_OBJECT = 512


class Sum(NamedTuple):
    label: bytes
    """Of what was summed, as the ring compares it."""
    totals: list[HostArray]


@dataclass(frozen=True)
class Record:
    step: int
    members: tuple[int, ...]
    rank: int
    sums: list[Sum]

    @property
    def nbytes(self) -> int:
        totals = sum(x.nbytes + _BYTES_AN_OBJECT for each in self.sums for x in each.totals)
        return totals + 8 * len(self.members) + _BYTES_AN_OBJECT * (1 + len(self.sums))


class Backlog:
    """Records that wait for another thread.

    A state's size is room enough. If more piles up while the state is being sent, then the totals
    come faster than the link can carry them, and no amount of room would do.
    """

    def __init__(self, state_bytes: int) -> None:
        self.limit = max(state_bytes, _LEAST_BACKLOG_BYTES)
        self._records: deque[Record] = deque()
        self._bytes = 0
        self._changed = threading.Condition()

    def __len__(self) -> int:
        return len(self._records)

    def put(self, record: Record) -> bool:
        """False if it is full, which it is once it has gone past its limit."""
        with self._changed:
            if self._bytes > self.limit:
                return False
            self._records.append(record)
            self._bytes += record.nbytes
            self._changed.notify()
            return True

    def take(self, timeout: float) -> Record | None:
        with self._changed:
            if not self._changed.wait_for(self.__len__, timeout):
                return None
            self._bytes -= (record := self._records.popleft()).nbytes
            return record

    def keep_oldest(self, count: int) -> None:
        with self._changed:
            while len(self._records) > count:
                self._bytes -= self._records.pop().nbytes


def send_record(link: Link, record: Record, later: int, limit: WaitLimit) -> None:
    """`later` more have committed since."""
    sums = [
        (label.hex(), [(x.dtype.name, x.size) for x in totals]) for label, totals in record.sums
    ]
    description = json.dumps([record.step, record.members, record.rank, later, sums]).encode()
    link.send_sized(description, limit)
    for each in record.sums:
        for total in each.totals:
            link.send(bytes_of(total), limit)


def receive_description(link: Link, limit: WaitLimit) -> tuple[Record, int]:
    """A record whose totals are yet to be received, and how many more have committed since."""
    text = link.receive_sized(limit)
    try:
        step, members, rank, later, described = json.loads(text)
        sums = [
            Sum(bytes.fromhex(label), [empty((size,), dtype) for dtype, size in totals])
            for label, totals in described
        ]
        return Record(int(step), tuple(members), int(rank), sums), int(later)
    except (ValueError, TypeError, RecursionError, MemoryError) as error:
        raise StepAborted(f"{link.peer} sent a damaged description of a step: {error}") from None


def receive_totals(link: Link, record: Record, limit: WaitLimit) -> None:
    for each in record.sums:
        for total in each.totals:
            link.receive_into(bytes_of(total), limit)
