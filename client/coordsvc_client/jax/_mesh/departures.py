"""Hears of departures in the background, so that a wait for a peer can be cut short."""

from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial

from coordsvc_client import CoordinationError, Round
from coordsvc_client.jax._executor import Executor

_POLL_INTERVAL = 0.05

News = Callable[[], str | None]
"""Says why a wait is now in vain, if it is. It never blocks, and any thread may call it."""


class DepartureWatch:
    """One call serves every later round with the same members, so a step pays nothing for it."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._call: Future[str] = Future()

    def follow(self, rnd: Round) -> None:
        """Must be called for every round that has lost or admitted a member."""
        self._call.cancel()
        self._call = self._start(rnd, None)

    @property
    def news(self) -> News:
        return partial(_news_from, self._call)

    @contextmanager
    def only(self, rnd: Round, peer: int) -> Iterator[News]:
        """Of that member and this one alone."""
        call = self._start(rnd, (peer, rnd.members[rnd.rank]))
        try:
            yield partial(_news_from, call)
        finally:
            call.cancel()

    def _start(self, rnd: Round, tasks: Collection[int] | None) -> Future[str]:
        return self._executor.start("the watch for departures", partial(self._watch, rnd, tasks))

    async def _watch(self, rnd: Round, tasks: Collection[int] | None) -> str:
        try:
            # The first departure answers every later call at once, so it has to poll.
            while not (gone := [x for x in await rnd.wait_departure() if not tasks or x in tasks]):
                await self._executor.sleep(_POLL_INTERVAL)
        except CoordinationError as error:
            return str(error)
        return f"task {gone[0]} has dropped out"


def _news_from(call: Future[str]) -> str | None:
    if not call.done():
        return None
    return "the round is over" if call.cancelled() or call.exception() else call.result()
