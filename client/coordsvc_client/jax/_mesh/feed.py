"""A member's end of background joins: it sends a snapshot, and then each later step's totals.

The member's own thread only ever hands over references, or hangs up. A thread for each joiner
does the rest.
"""

import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import suppress
from functools import partial

from coordsvc_client.jax._arrays.snapshot import Snapshot
from coordsvc_client.jax._errors import StepAborted
from coordsvc_client.jax._executor import detach, spawn
from coordsvc_client.jax._mesh.copy import send_state
from coordsvc_client.jax._mesh.links import Link, WaitLimit
from coordsvc_client.jax._mesh.records import Backlog, Record, send_record

BUSY, WELCOME, PREPARING = b"\0", b"\1", b"\2"

# A joiner reads from a thread that does nothing else, so one that takes no byte for so long is
# frozen or cut off.
_SILENCE = 10.0
_LOOK_UP_EVERY = 0.1
_RING_QUIET_FOR = 0.01
# So that the joiner can tell a busy member from a dead one.
_LONGEST_PAUSE = 1.0
# What the kernel has been given can no longer be held back for the ring.
_UNSENT_BYTES = 1 << 18

Traffic = Callable[[], int | None]
"""Counts the ring's bytes, or gives None between sums."""


class Feed:
    """Joiners share one snapshot and the same records, so many cost the memory of one."""

    def __init__(self, traffic: Traffic) -> None:
        self._traffic = traffic
        self._lock = threading.Lock()
        self._open = False
        self._waiting: dict[int, Link] = {}
        self._streams: list[_Stream] = []

    def admit(self, joiner: int, _round: int) -> Callable[[Link], None]:
        return partial(self._enlist, joiner)

    def begin_attempt(self, snapshot: Callable[[], Snapshot | None]) -> bool:
        """Serves those that have called since the last. Says whether the totals are wanted."""
        with self._lock:
            self._open = True
            self._streams = [each for each in self._streams if not each.is_over]
            waiting, self._waiting = self._waiting, {}
        if waiting:
            state = None if any(each.holds_state for each in self._streams) else snapshot()
            for link in waiting.values():
                if state is None:
                    _turn_away(link)
                else:
                    self._streams.append(_Stream(link, state, self._traffic))
        return bool(self._streams)

    def pass_on(self, record: Record) -> None:
        for each in self._streams:
            if not each.backlog.put(record):
                each.close()

    def close(self) -> None:
        """Until the next attempt. The next record might not follow from the last."""
        with self._lock:
            self._open = False
            waiting, self._waiting = self._waiting, {}
        for link in waiting.values():
            _turn_away(link)
        for stream in self._streams:
            stream.close()

    def _enlist(self, joiner: int, link: Link) -> None:
        with self._lock:
            if earlier := self._waiting.pop(joiner, None):
                earlier.close()
            if self._open:
                self._waiting[joiner] = link
            else:
                _turn_away(link)


class _Stream:
    def __init__(self, link: Link, state: Snapshot, traffic: Traffic) -> None:
        self.backlog = Backlog(state.nbytes)
        self._link = link
        self._state: Snapshot | None = state
        self._closed = False
        self._limit = _Yielding(traffic, lambda: "closed" if self._closed else None)
        self._sending = detach("coordsvc-feed", self._send)

    @property
    def holds_state(self) -> bool:
        return self._state is not None

    @property
    def is_over(self) -> bool:
        return self._sending.done()

    def close(self) -> None:
        self._closed = True
        self._link.close()

    def _send(self) -> None:
        link, limit, backlog = self._link, self._limit, self.backlog
        try:
            with suppress(OSError):  # It has been closed already.
                link.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
            assert self._state is not None
            copying = spawn("coordsvc-snapshot", self._state.leaves)
            while not wait([copying], _LONGEST_PAUSE).done:
                link.send(PREPARING, limit)
            link.send(WELCOME, limit)
            send_state(link, self._state, limit)
            self._state = None
            # A joiner sends nothing, so this only finds out that it has hung up.
            while not link.receive_some(memoryview(bytearray(1))):
                if record := backlog.take(_LOOK_UP_EVERY):
                    send_record(link, record, len(backlog), limit)
                del record
        except StepAborted:
            pass  # The joiner reports it, if it is alive.
        finally:
            self._state = None
            self.close()
            backlog.keep_oldest(0)


class _Yielding(WaitLimit):
    """Holds a sender back, whenever its link is full, for as long as the ring is moving bytes.

    A sum that only waits does not count. A spare's lasts for nearly the whole step.
    """

    def __init__(self, traffic: Traffic, objection: Callable[[], str | None]) -> None:
        super().__init__(_SILENCE, objection)
        self._traffic = traffic
        self._seen: int | None = None

    def check(self) -> None:
        until = time.monotonic() + _LONGEST_PAUSE
        super().check()
        while (count := self._traffic()) not in (None, self._seen) and time.monotonic() < until:
            self._seen = count
            time.sleep(_RING_QUIET_FOR)


def _turn_away(link: Link) -> None:
    with suppress(StepAborted):
        link.send_some(memoryview(BUSY))
    link.close()
