"""The members of a round, as this worker is connected with them."""

import logging
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from contextlib import closing
from functools import partial
from typing import Any

from coordsvc_client.jax._arrays.snapshot import Snapshot
from coordsvc_client.jax._data_parallel.watch import DepartureWatch
from coordsvc_client.jax._errors import StepAborted, describe
from coordsvc_client.jax._executor import spawn
from coordsvc_client.jax._mesh.copy import providers, receive_state, send_state
from coordsvc_client.jax._mesh.links import Link, Patience
from coordsvc_client.jax._mesh.port import DataPort, Endpoint, Purpose
from coordsvc_client.jax._mesh.ring import Ring

_log = logging.getLogger("coordsvc_client.jax")


class Group:
    """Made in a round whose members are new, or follow an aborted step. Its ring outlasts it."""

    def __init__(self, port: DataPort, rnd: Any, watch: DepartureWatch, timeout: float) -> None:
        self.ring = Ring(rnd.rank, rnd.world_size)
        self._port = port
        self._round = rnd
        self.watch = watch
        self._timeout = timeout
        self._me: int = rnd.members[rnd.rank]
        self._offer: Future[Snapshot] = Future()
        self._round_over = threading.Event()
        self._served: set[int] = set()
        port.open_for(rnd.number, self._welcome)

    def offer(self, state: Snapshot) -> None:
        """Lets this round's joiners copy it, in the background."""
        self._offer.set_result(state)

    def copy_state(self, peers: Mapping[int, Endpoint], like: Snapshot) -> Snapshot:
        rnd = self._round
        joiners = [each for each in peers if each not in rnd.sources]
        sources = [each for each in rnd.sources if each in peers]
        failure = StepAborted("no source is left to copy the state from")
        for provider in providers(self._me, sources, joiners) if sources else ():
            patience = Patience(self._timeout, partial(self._objection_to_copy, provider))
            try:
                link = self._port.dial(peers[provider], Purpose.COPY, rnd.number, patience)
                with closing(link):
                    return receive_state(link, rnd.step, like, patience)
            except StepAborted as error:
                _log.warning("could not copy step %d from task %d: %s", rnd.step, provider, error)
                failure = error
        raise failure

    def dial_next(self, peers: Mapping[int, Endpoint]) -> None:
        rnd = self._round
        patience = Patience(self._timeout, lambda: self._objection_after_round() or self.watch.news)
        if (following := next_member(rnd, self._me)) != self._me:
            self.ring.outgoing = self._port.dial(
                peers[following], Purpose.RING, rnd.number, patience
            )

    def end_round(self) -> None:
        if not self._round_over.is_set():
            self._port.refuse_all()
            self._round_over.set()
            self._offer = Future()  # Lets go of that round's state.

    def _objection_to_copy(self, provider: int) -> str | None:
        # The step is lost with any member, but the next attempt needs this copy all the same.
        return self._objection_after_round() or self.watch.news_of(provider, self._me)

    def _objection_after_round(self) -> str | None:
        return "the round is over" if self._round_over.is_set() else None

    def _welcome(self, purpose: int, sender: int) -> Callable[[Link], None] | None:
        rnd = self._round
        if purpose == Purpose.RING and sender == rnd.members[rnd.rank - 1]:
            return None if self.ring.incoming else partial(setattr, self.ring, "incoming")
        if purpose == Purpose.COPY and sender in rnd.joined and sender not in self._served:
            # A joiner asks each member once, and each copy holds a thread until the round ends.
            self._served.add(sender)
            return self._start_sending
        return None

    def _start_sending(self, link: Link) -> None:
        spawn("coordsvc-copy", partial(self._send, link, self._offer))

    def _send(self, link: Link, offer: Future[Snapshot]) -> None:
        patience = Patience(self._timeout, self._objection_after_round)
        try:
            patience.wait(lambda seconds: wait([offer], seconds).done, "no state came")
            send_state(link, offer.result(), patience)
        except StepAborted:
            pass  # The joiner reports it, if it is alive.
        except Exception as error:
            _log.warning("could not send the state to %s: %s", link.peer, describe(error))
        finally:
            link.close()


def next_member(rnd: Any, task_id: int) -> int:
    """The one that it sends to in the ring."""
    return int(rnd.members[(rnd.members.index(task_id) + 1) % rnd.world_size])
