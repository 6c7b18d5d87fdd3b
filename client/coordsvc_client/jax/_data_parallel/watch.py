"""Hears of departures in the background, so that a wait for a peer can be cut short."""

import time
from typing import Any

from coordsvc_client import CoordinationError
from coordsvc_client.jax._executor import Runtime, resolved_here

_POLL_INTERVAL = 0.05


class DepartureWatch:
    """One call serves every later round with the same members, so a step pays nothing for it."""

    def __init__(self, rnd: Any, runtime: Runtime) -> None:
        self._round = rnd
        self._call = runtime.start_call(rnd.wait_departure)
        self._next_poll = 0.0

    @property
    def news(self) -> str | None:
        if not self._call.done():
            return None
        if self._call.cancelled():
            return "train has ended"
        return str(self._call.exception() or f"task {self._call.result()[0]} has dropped out")

    def news_of(self, *task_ids: int) -> str | None:
        """Like `news`, of these tasks alone. The first departure hides later ones, so it polls."""
        if self.news is None or time.monotonic() < self._next_poll:
            return None
        self._next_poll = time.monotonic() + _POLL_INTERVAL
        try:
            gone = set(resolved_here(self._round.wait_departure())).intersection(task_ids)
        except CoordinationError as error:
            return str(error)
        return f"task {min(gone)} has dropped out" if gone else None


class Watches:
    """A blocking call cannot be cancelled, so a watch that a joiner has outdated is kept.

    It serves again when the joiner goes, and so a worker that comes and goes leaves none behind.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._by_members: dict[tuple[int, ...], DepartureWatch] = {}

    def of(self, rnd: Any) -> DepartureWatch:
        """Must be called for every round that has lost or admitted a member."""
        stayed = set(rnd.members).difference(rnd.joined)
        kept = {ids: each for ids, each in self._by_members.items() if stayed.issuperset(ids)}
        if rnd.members not in kept:
            kept[rnd.members] = DepartureWatch(rnd, self._runtime)
        self._by_members = kept
        return kept[rnd.members]
