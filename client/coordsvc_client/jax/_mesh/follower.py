"""A joiner's end of a background join. A thread receives while the joiner compiles or replays."""

import math
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import closing
from functools import partial

from coordsvc_client.jax._arrays.snapshot import Snapshot
from coordsvc_client.jax._errors import StepAborted, release_frames
from coordsvc_client.jax._executor import spawn
from coordsvc_client.jax._mesh.copy import receive_state
from coordsvc_client.jax._mesh.feed import PREPARING, WELCOME
from coordsvc_client.jax._mesh.links import Link, WaitLimit
from coordsvc_client.jax._mesh.port import CONNECT_TIMEOUT
from coordsvc_client.jax._mesh.records import Backlog, Record, receive_description, receive_totals

_LOOK_UP_EVERY = 0.02


class Busy(StepAborted):
    """The member runs no step just now, or is sending another joiner a snapshot."""


class Overflow(StepAborted):
    """The totals came faster than they were taken."""


class Follower:
    def __init__(self, dial: Callable[[WaitLimit], Link], like: Snapshot, stride: int = 1) -> None:
        """A record leads to the next multiple of `stride`."""
        self._stride = stride
        self.latest = 0
        """The step that the member is known to have reached."""
        self._backlog = Backlog(like.nbytes)
        self._copy: Future[list[Snapshot]] = Future()
        self._link: Link | None = None
        self._closed = False
        # The caller judges a silence, since it can ask whether the job has moved on.
        self._limit = WaitLimit(math.inf, lambda: "it was given up" if self._closed else None)
        self._receiving = spawn("coordsvc-follower", partial(self._receive, dial, [like]))

    @property
    def received(self) -> int:
        return self._link.received if self._link else 0

    @property
    def has_ended(self) -> bool:
        return self._receiving.done()

    def take(self, timeout: float) -> Snapshot | Record | None:
        """First the state, then each record. When all are taken, it raises why they have ended."""
        for _ in range(math.ceil(timeout / _LOOK_UP_EVERY)):
            ended = self.has_ended
            if not wait([self._copy], _LOOK_UP_EVERY).done:
                pass
            elif untaken := self._copy.result():
                return untaken.pop()
            elif record := self._backlog.take(0 if ended else _LOOK_UP_EVERY):
                return record
            if ended:
                raise self._receiving.result()
        return None

    def close(self) -> None:
        self._closed = True
        if self._link:
            self._link.close()

    def _receive(self, dial: Callable[[WaitLimit], Link], like: list[Snapshot]) -> StepAborted:
        """`like` is in a list so that it is not kept once the copy has replaced it."""
        limit = self._limit
        try:
            with closing(link := dial(limit.at_most(CONNECT_TIMEOUT))):
                self._link = link
                while (word := link.receive(len(WELCOME), limit)) == PREPARING:
                    pass
                if word != WELCOME:
                    return Busy()
                copy = [receive_state(link, None, like.pop(), limit)]
                self.latest = copy[0].step
                self._copy.set_result(copy)
                self._receive_records(link, self.latest)
        except StepAborted as error:
            release_frames(error)
            return StepAborted(str(error))
        self._backlog.keep_oldest(1)  # Enough to compile with, and the rest are of no use now.
        size = self._backlog.limit >> 20
        return Overflow(f"over {size:,} MiB of totals were waiting to be replayed")

    def _receive_records(self, link: Link, step: int) -> None:
        """Until the backlog is full. It then hangs up, or the member would have to keep them."""
        while True:
            record, later = receive_description(link, self._limit)
            if record.step != step:
                raise StepAborted(f"{link.peer} sent the totals of step {record.step}, not {step}")
            step += self._stride - step % self._stride
            self.latest = step + later * self._stride
            receive_totals(link, record, self._limit)
            if not self._backlog.put(record):
                return
            del record
