"""One try at a step: its sums, its vote, and why it was given up, if it was."""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax

from coordsvc_client import InvalidRequest
from coordsvc_client.jax._arrays.leaves import HostArray
from coordsvc_client.jax._arrays.summands import Summands
from coordsvc_client.jax._errors import StepAborted
from coordsvc_client.jax._executor import Executor
from coordsvc_client.jax._lockstep.events import RoundBegan, StepReady
from coordsvc_client.jax._mesh.links import WaitLimit
from coordsvc_client.jax._mesh.records import Sum
from coordsvc_client.jax._mesh.ring import Disagreement, Ring
from coordsvc_client.jax._tracing import Tracer

_TWO_THREADS = (
    "two threads are in step.sum at once, so members could add up different calls; sum from one "
    "thread, let every sum end before step_fn returns, and put what belongs together in one tree"
)
_MOST_SHARD_COUNTS = 16

Vote = Callable[[StepReady], Awaitable[str | None]]
"""Gives the cause if the step is aborted."""
Hook = Callable[[Any], Awaitable[object]]


class Attempt:
    replaying = False

    def __init__(
        self,
        rnd: RoundBegan,
        ring: Ring,
        limit: WaitLimit,
        executor: Executor,
        tracer: Tracer,
        vote: Vote,
    ) -> None:
        self.round = rnd
        self.failure: str | None = None
        self.committed = False
        self.seconds_in_sums = 0.0
        """And in the vote. Waiting for this member's own arrays does not count."""
        self.sums: list[Sum] | None = None
        """Set it to a list, and each sum's totals are kept there for a joiner."""
        self.runs_a_shard = False
        self.may_break_off = False
        """Set it, and if this member turns out to be a spare, it ends before it waits for any."""
        self.broke_off = False
        self._shard_counts: set[int] = set()
        self.limit = limit
        self._ring = ring
        self._executor = executor
        self._tracer = tracer
        self._vote: Vote | None = vote
        self._hooks: list[Hook] = []
        self._stops = self._voting = self._returned = False
        self._vote_error: BaseException | None = None
        self._lock = threading.Lock()
        self._callers: list[int] = []
        """The thread of each sum under way. One event loop may queue several, in its own order."""
        self._misused = False
        self._own = _caller()
        self._helpers: list[tuple[int, int]] = []
        """The other threads and tasks that have summed."""

    @property
    def ready(self) -> StepReady:
        return StepReady(self._stops, tuple(sorted(self._shard_counts)[:_MOST_SHARD_COUNTS]))

    def shards(self, n: int) -> range:
        self._shard_counts.add(n)
        rank, size = self.round.rank, len(self.round.members)
        mine = range(*(-(-n * each // size) for each in (rank, rank + 1)))
        self.runs_a_shard |= bool(mine)
        return mine

    def upcoming_sums(self) -> Sequence[bytes]:
        """Their labels, as far as they are known."""
        return ()

    def stop(self) -> None:
        if self._voting or self._returned:
            raise InvalidRequest(
                f"step.stop() comes after the vote on step {self.round.step}; call it in step_fn "
                "before step.commit(), and not in after_commit, or else in the next step"
            )
        self._stops = True

    def after_commit(self, hook: Hook) -> None:
        if self._returned:
            raise InvalidRequest(f"step {self.round.step} is over; call after_commit in step_fn")
        self._hooks.append(hook)

    async def reduce(self, tree: Any, *, mean: bool) -> Any:
        with self._turn():
            if self._voting:
                self._raise_if_aborted()
                raise InvalidRequest("a sum comes after step.commit(); commit after the last sum")
            self._before_waiting()
            summands = Summands(tree, mean=mean)
            work = partial(self._reduce, summands, mean, self._overtakers())
            try:
                totals = await self._executor.offload(work)
            except BaseException as error:
                # However it ended, and even if step_fn swallows this, the ring is now out of step.
                aborted = isinstance(error, StepAborted)
                self.give_up(str(error) if aborted else "a sum was interrupted")
                raise
            return summands.unflatten(totals)

    async def commit(self) -> None:
        with self._turn():
            self._raise_if_aborted()
            if self.committed:
                return
            if self._voting or self._vote is None:
                raise InvalidRequest("step.commit() is under way, or has failed; call it once")
            self._before_waiting()
            self._voting, began = True, time.monotonic()
            try:
                await self._end_sums([])
                cause = await self._vote(self.ready)
            except StepAborted as error:
                cause = str(error)
            except BaseException as error:
                self._vote_error = error
                raise
            self.seconds_in_sums += time.monotonic() - began
            if cause is not None:
                self.give_up(cause)
                raise StepAborted(cause)
            self.committed = True

    def check_vote(self) -> None:
        """For when `step_fn` has ended. Nobody knows how a vote went that was broken off."""
        if self._voting and not self.committed and self.failure is None:
            if isinstance(self._vote_error, Exception):
                raise self._vote_error
            raise InvalidRequest(
                "step.commit() was cancelled or not awaited, so this worker cannot know whether "
                "the step counts; await it with no timeout of your own"
            )

    async def finish(self, values: list[Any]) -> None:
        """Waits until the next state has been computed: a report of it must not be a promise."""
        with self._turn():
            self._returned = True
            if not self._voting:
                await self._end_sums(values)
            elif self.committed:
                await self._executor.offload(partial(jax.block_until_ready, values))

    def give_up(self, reason: str) -> None:
        """A sum that is still running ends."""
        self.failure = self.failure or reason
        self.limit.objection = partial(str, self.failure)

    def close(self) -> list[Hook]:
        """It keeps nothing that leads to arrays, since a hook may refer to the step."""
        self._returned, self._vote, self._vote_error = True, None, None
        self.limit.objection = lambda: "the step is over"
        hooks, self._hooks = self._hooks, []
        return hooks

    def _before_waiting(self) -> None:
        may, self.may_break_off = self.may_break_off, False
        if may and any(self._shard_counts) and not self.runs_a_shard:
            self.broke_off = True
            self.give_up("this member has no shard, and compiles first")
            self._raise_if_aborted()

    def _raise_if_aborted(self) -> None:
        if self.failure is not None:
            raise StepAborted(self.failure)

    async def _end_sums(self, values: list[Any]) -> None:
        if self._callers[1:] or not self._ring.can_end_step_at_once() or not _ready(values):
            await self._executor.offload(partial(self._finish, values))
        else:
            self._finish(values)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Members match their sums by order alone, and between threads there is none."""
        thread = threading.get_ident()
        with self._lock:
            if self._returned:
                raise InvalidRequest(
                    f"step {self.round.step} is over; use the step that step_fn is given, "
                    "and await each of its calls before it returns"
                )
            self._misused |= any(each != thread for each in self._callers)
            if self._misused:
                raise InvalidRequest(_TWO_THREADS)
            self._callers.append(thread)
        try:
            yield
        finally:
            with self._lock:
                self._callers.remove(thread)

    def _overtakers(self) -> int:
        """How many helpers that were started after the calling one have summed before it.

        It goes into the sum's label, so members whose helpers came in another order disagree.
        """
        if (caller := _caller()) == self._own or caller in self._helpers:
            return 0
        self._helpers.append(caller)
        return sum(each > caller for each in self._helpers)

    def _reduce(self, summands: Summands, mean: bool, overtakers: int) -> list[HostArray]:
        arrays = summands.flatten()
        digest = (int.from_bytes(summands.digest) ^ overtakers).to_bytes(len(summands.digest))
        label, began = (self.round.number, digest), time.monotonic()
        divisor = len(self.round.members) if mean else 1
        try:
            with self._tracer.waiting("sum"):
                totals = self._ring.reduce(arrays, divisor, label, self.limit, summands.deliver)
            if self.sums is not None:
                kept = [each.copy() for each in totals] if summands.lends_totals else totals
                self.sums.append(Sum(digest, kept))
            return totals
        except Disagreement as other:
            did = "had finished its step" if other.finished else "summed something else"
            reason = (
                f"it summed {summands} where {other.peer} {did}; every member, even one with no "
                "shard, must make the same calls of step.sum, in the same order, with the same "
                "shapes and dtypes"
            )
        except StepAborted as error:
            reason = str(error)
        finally:
            self.seconds_in_sums += time.monotonic() - began
        self.give_up(reason)  # Before a sum that is queued behind this one can start.
        raise StepAborted(reason)

    def _finish(self, values: list[Any]) -> None:
        self._ring.end_step(self.round.number, self.limit)
        jax.block_until_ready(values)


def _caller() -> tuple[int, int]:
    """This thread and task, by numbers that grow with each one that is started."""
    try:
        task = asyncio.current_task()
    except RuntimeError:
        task = None
    number = task.get_name().removeprefix("Task-") if task else ""
    return threading.get_native_id(), int(number) if number.isdecimal() else 0


def _ready(values: list[Any]) -> bool:
    return all(each.is_ready() for each in values if hasattr(each, "is_ready"))
