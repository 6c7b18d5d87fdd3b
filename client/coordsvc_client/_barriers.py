"""A task's way through set-up, rounds and the loop."""

import inspect
import logging
import threading
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import replace

from coordsvc_client import _arguments as arguments
from coordsvc_client._errors import InvalidRequest, Unsynced
from coordsvc_client._round import Release, Round, RoundState, make_release
from coordsvc_client._session.caller import Caller
from coordsvc_proto import messages as m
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

    async def begin_loop(
        self, request: m.BeginLoop, read_step: Callable[[], Awaitable[int]] | None = None
    ) -> RoundState:
        """`read_step` gives the step anew if the request asks to be told that it is stale."""
        with self._one_wait:
            self._in_setup = False
            started, waited = self._clock(), 0.0
            while (
                isinstance(answer := await self._wait(request, waited), m.StepStale) and read_step
            ):
                step = await read_step()
                with arguments.checked:
                    request = replace(request, step=step, step_read_after_round=answer.round)
                waited = self._clock() - started
            news = self._caller.expect(answer, m.RoundStarted)
            self.round = RoundState(self._caller, news, self.round)
        if news.rolled_back_from is not None:
            _log.warning(
                "job %r has reached step %d before, but round %d runs step %d: the work between "
                "them is being done again",
                *(self._caller.session.hello.job, news.rolled_back_from, news.number, news.step),
            )
        return self.round

    async def barrier(self, request: m.Barrier) -> Release:
        with self._one_wait:
            if self._in_setup:
                return await self._setup_barrier(request)
            if (rnd := self.round) is None:
                raise Unsynced("this task has not been admitted to a round; call begin_loop again")
            rnd.check_not_ended(f"the barrier {request.name!r}")
            tasks = request.tasks or rnd.default_tasks
            vote = (request.votes_no, request.payload, request.timeout, request.on_timeout)
            answer = await self._wait(m.Barrier(rnd.news.number, request.name, tasks, *vote))
            if isinstance(answer, m.Error) and answer.code is m.ErrorCode.UNSYNCED:
                rnd.broken = True
            released = self._caller.expect(answer, m.Released, rnd.news.number)
            return rnd.membership.release(released, tasks)

    async def drop_out(self) -> None:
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

    async def _wait(self, request: m.BeginLoop | m.Barrier, waited: float = 0.0) -> m.Answer:
        try:
            return await self._caller.answer_to(request, waited)
        except BaseException:
            # A cancelled begin_loop comes after its round's work, and so takes none of it back.
            if isinstance(request, m.Barrier):
                self._break_round()
            raise

    def _break_round(self) -> None:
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
        replace(template, step=self._report)  # Checks `start` now, and not at the first round.

    def __aiter__(self) -> "Loop":
        return self

    async def __anext__(self) -> Round:
        while not self._ended:
            self._barriers.loop_ran_to_end = False
            self._close_round()
            step = await self._read_start() if self._report is None else self._report
            read_step = self._read_start if self._start else None
            with arguments.checked:
                request = m.BeginLoop(step, *self._timeouts, 0 if read_step else None)
            self._round = rnd = await self._barriers.begin_loop(request, read_step)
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

    async def _end_round(self, rnd: RoundState, last: m.Barrier, retry_unless_ok: bool) -> Release:
        release = await self._barriers.barrier(last)
        rnd.retry |= retry_unless_ok and not release.ok
        rnd.ended = True
        return release

    def _close_round(self) -> None:
        rnd, self._round = self._round, None
        if rnd is None:
            return
        rnd.end, rnd.ended = None, False
        if not rnd.broken:
            self._report = rnd.news.step + (not rnd.retry)
        elif self._start is not None:
            self._report = None

    async def _read_start(self) -> int:
        assert self._start is not None
        step = self._start()
        if inspect.isawaitable(step):
            step = await step
        with arguments.checked:
            return arguments.integer(step, "what start() returns")
