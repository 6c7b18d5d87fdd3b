"""The thread that averages a delta while the inner steps go on, and watches the ring meanwhile."""

from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any

from coordsvc_client.jax._arrays.leaves import HostArray
from coordsvc_client.jax._diloco.codecs import Codec
from coordsvc_client.jax._diloco.ring import Delta, Total, WeightedSum
from coordsvc_client.jax._errors import StepAborted
from coordsvc_client.jax._executor import spawn
from coordsvc_client.jax._lockstep.events import RoundBegan, StepFailed
from coordsvc_client.jax._lockstep.plane import failure_in_ring
from coordsvc_client.jax._mesh.departures import News
from coordsvc_client.jax._mesh.links import Link, WaitLimit

_LOOK_UP_EVERY = 0.05


@dataclass(frozen=True)
class Average:
    total: Total
    mean: HostArray | None
    """None if all the weights are zero."""
    residual: HostArray | None


class Averaging:
    """Of one attempt.

    A member that gives the attempt up hangs up, and waits at the vote. The others may be minutes
    of inner steps away from that, so each passes the hang-up on at once, and breaks off.
    """

    def __init__(
        self,
        rnd: RoundBegan,
        links: tuple[Link | None, Link | None],
        codec: Codec,
        timeout: float,
        news: News,
    ) -> None:
        self.result: Future[Average | None] = Future()
        """None if it has failed."""
        self._round, self._codec = rnd, codec
        self._outgoing, self._incoming = links
        self._delta: Future[Delta] = Future()
        self._closed: Future[None] = Future()
        self._limit = WaitLimit(timeout, lambda: "closed" if self._closed.done() else news())
        self._is_summing = False
        self._reason: str | None = None
        self._thread = spawn("coordsvc-averaging", self._run)

    def give(self, delta: Delta) -> None:
        self._delta.set_result(delta)

    def failure(self, seconds_in_attempt: float) -> StepFailed | None:
        """It raises any error of the thread's that is no fault of a peer."""
        if self._thread.done():
            self._thread.result()
        if self._reason is None:
            return None
        # Inner steps can be broken off, so however long they take, they make nobody late.
        waits = self._limit.last_wait, seconds_in_attempt
        return failure_in_ring(self._reason, self._outgoing, self._incoming, *waits)

    def traffic(self) -> int | None:
        if not (self._is_summing and self._outgoing and self._incoming):
            return None
        return self._outgoing.sent + self._incoming.received

    def close(self) -> None:
        self._closed.set_result(None)

    def _run(self) -> None:
        try:
            self._watch_until(self._delta)
            self.result.set_result(self._average(self._delta.result()))
            self._watch_until(self._closed)
        except StepAborted as error:
            self._reason = str(error)
            if not self._closed.done():
                for link in filter(None, (self._outgoing, self._incoming)):
                    link.close()
        finally:
            if not self.result.done():
                self.result.set_result(None)

    def _watch_until(self, awaited: Future[Any]) -> None:
        while not wait([awaited], _LOOK_UP_EVERY).done:
            self._limit.check()
            if self._outgoing and self._outgoing.peer_has_hung_up():
                raise StepAborted(f"the connection with {self._outgoing.peer} broke: it was closed")

    def _average(self, delta: Delta) -> Average:
        own = WeightedSum(delta, self._codec, self._limit)
        self._is_summing = True
        try:
            total = own.run(self._round, self._outgoing, self._incoming)
        finally:
            self._is_summing = False
        return Average(total, total.mean(self._codec) if total.weight else None, own.residual)
