"""A task's way through set-up, rounds and the loop."""

import inspect
import logging
import threading
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import replace

from coordsvc_client import _arguments as arguments
from coordsvc_client._errors import InvalidRequest, Unsynced
from coordsvc_client._round import Round, RoundState, not_in_loop
from coordsvc_client._session.caller import Caller, NextRound
from coordsvc_proto import messages as m
from coordsvc_proto.membership import Release, make_release
from coordsvc_proto.taskset import NO_TASKS, TaskSet

_log = logging.getLogger("coordsvc_client")

Start = int | Callable[[], int] | Callable[[], Awaitable[int]]


class Barriers:
    def __init__(self, caller: Caller, clock: Callable[[], float]) -> None:
        self._caller = caller
        self._clock = clock
        self.round: RoundState | None = None
        self.loop_ran_to_end = False
        self._in_setup = True
        self._setups_passed: Counter[tuple[str, TaskSet | None]] = Counter()
        self._one_wait = _OneWait(caller)
        self._next = NextRound()

    async def begin_loop(
        self, request: m.BeginLoop, read_step: Callable[[], Awaitable[int]] | None = None
    ) -> RoundState:
        """`read_step` gives the step anew if the request asks to be told that it is stale."""
        with self._one_wait:
            self._in_setup = False
            started = self._clock()
            if self.round is not None:
                self.round.ended = False
            answer = await self._arrive(request)
            while isinstance(answer, m.StepStale):
                if read_step:
                    step = await read_step()
                    with arguments.checked:
                        request = replace(request, step=step, step_read_after_round=answer.round)
                answer = await self._caller.answer_to(request, self._clock() - started)
            news = self._caller.expect(answer, m.RoundStarted)
            self.round = RoundState(self._caller, news, self.round)
        if news.rolled_back_from is not None:
            _log.warning(
                "job %r has reached step %d before, but round %d runs step %d: the work between "
                "them is being done again",
                *(self._caller.session.hello.job, news.rolled_back_from, news.number, news.step),
            )
        return self.round

    async def barrier(self, name: str, tasks: TaskSet | None, vote: arguments.Vote) -> Release:
        with self._one_wait:
            rnd = self.round
            if tasks is None and rnd is not None:
                tasks = rnd.default_tasks
            with arguments.checked:
                request = m.Barrier(rnd.news.number if rnd else 0, name, tasks, *vote)
            if self._in_setup:
                return await self._setup_barrier(request)
            if rnd is None:
                raise Unsynced("this task has not been admitted to a round; call begin_loop again")
            rnd.check_not_ended("a barrier")
            return await self._pass(rnd, request, self._caller.answer_to(request))

    async def end_round(self, rnd: RoundState, request: m.Barrier) -> Release:
        """`request` carries the next begin_loop."""
        with self._one_wait:
            rnd.check_not_ended("a second rnd.end()")
            self._next = NextRound()
            release = await self._pass(rnd, request, self._caller.end_round(request, self._next))
            rnd.ended = True
            return release

    def before_leaving(self) -> int | None:
        """Its last round, if it has asked for another that it will take no part in."""
        return self.round.news.number if self.round and self._next.call_id else None

    async def drop_out(self) -> None:
        self._caller.check_process()
        self._break_round()
        await self._caller.call(m.DropOut(), m.Done)

    async def _setup_barrier(self, request: m.Barrier) -> Release:
        key = (request.name, request.tasks)
        setup = m.SetupBarrier(
            *key, self._setups_passed[key], request.votes_no, request.payload, request.timeout
        )
        released = await self._caller.call(setup, m.Released)
        self._setups_passed[key] += 1
        return make_release(released, tuple(released.members or NO_TASKS), NO_TASKS)

    async def _arrive(self, request: m.BeginLoop) -> m.Answer:
        """Takes over the arrival that `end_round` made, unless that reports another step."""
        early, self._next = self._next, NextRound()
        if early.call_id:
            if request.step in (None, early.step):
                return await self._caller.answer_for(early)
            self._caller.withdraw(early)
        return await self._caller.answer_to(request)

    async def _pass(
        self, rnd: RoundState, request: m.Barrier, waiting: Awaitable[m.Answer]
    ) -> Release:
        try:
            answer = await waiting
        except BaseException:
            # Unlike a cancelled begin_loop, which comes after its round's work.
            self._break_round()
            raise
        if isinstance(answer, m.Error) and answer.code is m.ErrorCode.UNSYNCED:
            rnd.broken = True
        released = self._caller.expect(answer, m.Released, rnd.news.number)
        return rnd.membership.release(released, request.tasks)

    def _break_round(self) -> None:
        self._caller.withdraw(self._next)
        if self.round is not None:
            self.round.broken = True


class _OneWait:
    """Refuses a second wait at a barrier while its block runs."""

    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self._waiting = threading.Lock()

    def __enter__(self) -> None:
        self._caller.check_process()
        if not self._waiting.acquire(blocking=False):
            raise InvalidRequest(
                "this task already waits at a barrier; await that call first, "
                "or use rnd.side_barrier for background work"
            )

    def __exit__(self, *_: object) -> None:
        self._waiting.release()


class Loop:
    """What `client.loop` returns: it works out the step to report at each begin_loop."""

    def __init__(
        self, barriers: Barriers, steps: int | None, start: Start, template: m.BeginLoop
    ) -> None:
        self._barriers = barriers
        self._steps = steps
        self._timeouts = (template.timeout, template.on_timeout, template.quorum_timeout)
        self._start = start if callable(start) else None
        self._report = None if callable(start) else arguments.integer(start, "start")
        """The step to report next; None if `start` must be asked."""
        self._round: RoundState | None = None
        self._ended = False
        self._request = template
        replace(template, step=self._report)  # Checks `start` now, and not at the first round.

    def __aiter__(self) -> "Loop":
        return self

    async def __anext__(self) -> Round:
        while not self._ended:
            self._barriers.loop_ran_to_end = False
            self._close_round()
            step = await self._read_start() if self._report is None else self._report
            read_step = self._read_start if self._start else None
            self._round = rnd = await self._barriers.begin_loop(self._reporting(step), read_step)
            if self._steps is None or rnd.news.step < self._steps:
                rnd.end = self._end_round
                return Round(rnd)
            if rnd.membership.ids[rnd.membership.rank] in rnd.sources:
                rnd.default_tasks = rnd.sources if rnd.news.joined else None
                self._ended = self._barriers.loop_ran_to_end = True
            else:
                # It lacks the final state. If the sources die now, the job must go on from what
                # it does have, and not be taken for finished.
                await self._barriers.drop_out()
        raise StopAsyncIteration

    async def _end_round(
        self, rnd: RoundState, name: str, vote: arguments.Vote, retry_unless_ok: bool
    ) -> Release:
        if rnd is not self._barriers.round:
            raise not_in_loop(rnd)
        following = self._reporting(rnd.next_step)
        with arguments.checked:
            unless_ok = rnd.news.step if retry_unless_ok else None
            request = m.Barrier(rnd.news.number, name, None, *vote, following, unless_ok)
        release = await self._barriers.end_round(rnd, request)
        rnd.retry |= retry_unless_ok and not release.ok
        self._report = rnd.next_step
        return release

    def _reporting(self, step: int) -> m.BeginLoop:
        if self._request.step != step:
            with arguments.checked:
                self._request = m.BeginLoop(step, *self._timeouts, 0 if self._start else None)
        return self._request

    def _close_round(self) -> None:
        rnd, self._round = self._round, None
        if rnd is None:
            return
        rnd.end = None
        if not rnd.broken:
            self._report = rnd.next_step
        elif self._start is not None:
            self._report = None

    async def _read_start(self) -> int:
        assert self._start is not None
        step = self._start()
        if inspect.isawaitable(step):
            step = await step
        with arguments.checked:
            return arguments.integer(step, "what start() returns")
