"""One run of `coordsvc chaos`: keeps the workers up, strikes, and then requires progress."""

import asyncio
import math
import sys
from collections.abc import Callable, Coroutine, Iterator
from dataclasses import dataclass, replace
from functools import partial

from coordsvc.background import alongside
from coordsvc.chaos.check.checkers import progress
from coordsvc.chaos.clock import until
from coordsvc.chaos.inject.faults import Injector
from coordsvc.chaos.inject.schedule import Planned
from coordsvc.chaos.inject.worker import Worker
from coordsvc.chaos.mates import end_mates
from coordsvc.chaos.record.history import Event, Fault, Operation
from coordsvc.chaos.rig import Rig
from coordsvc.launch import Plan, StartError
from coordsvc.launch.groups import by_group
from coordsvc.launch.process import describe_exit
from coordsvc.launch.restarts import Restarts

_CHECK_INTERVAL = 0.2
_LINES_SHOWN = 15
_CLASSIC_BARRIERS = 8
_ENDS = ("leave", "exit")


@dataclass(frozen=True)
class Terms:
    duration: float
    """Of the faults, from the first round."""
    max_faults: float
    recover_every: int
    patience: float
    must_finish: bool


class Campaign:
    def __init__(
        self,
        rig: Rig,
        plan: Plan,
        faults: Iterator[Planned],
        terms: Terms,
        say: Callable[[str], None],
    ) -> None:
        self._rig = rig
        self._history = rig.history
        self._plan = plan
        self._faults = faults
        self._terms = terms
        self._say = say
        self._injector = Injector(rig, self._announce)
        self._striking: set[asyncio.Task[None]] = set()
        self._fired = 0

    async def run(self) -> None:
        """Raises `StartError` if the program cannot be tested. The rest is in the history."""
        try:
            async with asyncio.TaskGroup() as self._group:
                groups = by_group(self._plan.task_ids, self._plan.group_size)
                helpers = [self._spawn(self._keep_running(tasks)) for tasks in groups]
                helpers.append(self._spawn(self._follow_the_job()))
                await self._await_the_start()
                await self._strike()
                for helper in helpers:
                    helper.cancel()
        except* StartError as errors:
            raise errors.exceptions[0] from None

    @property
    def _over(self) -> bool:
        return self._history.job_state in ("finished", "failed")

    def _spawn(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        return self._group.create_task(work)

    async def _await_the_start(self) -> None:
        def begun() -> bool:
            return self._over or bool(self._history.rounds()) or is_classic()

        def is_classic() -> bool:
            """Only a repeated set-up barrier, or many of them, tell that from a slow start."""
            uses = {each.use for each in self._history.operations if each.use and each.release}
            return len(uses) >= _CLASSIC_BARRIERS or any(use[3] for use in uses)

        if not await until(begun, self._terms.patience):
            status = await self._rig.status()
            why = "; ".join(status.waits) if status else "no worker has connected"
            raise StartError(
                f"the job did not start within --patience {self._terms.patience:g} s "
                f"({why or 'nobody waits at a barrier'}); raise that, or see the workers' output"
            )

    async def _strike(self) -> None:
        clock, terms = self._rig.clock, self._terms
        end = clock() + terms.duration
        for count, planned in enumerate(self._faults, start=1):
            await until(lambda: self._over, min(planned.gap, end - clock()))
            ready = await until(
                partial(self._can_go_on, planned), min(terms.patience, end - clock())
            )
            if not ready or self._over or clock() >= end or self._fired >= terms.max_faults:
                break
            self._striking.add(strike := self._spawn(self._injector.inject(planned)))
            strike.add_done_callback(self._striking.discard)
            # Or a later fault could hide a hang, by restarting those who hang.
            if count % terms.recover_every == 0:
                if not await self._recovers():
                    return
                self._history.calm_since = None
        self._history.must_finish = terms.must_finish
        self._say("no more faults; waiting for " + ("the end" if terms.must_finish else "progress"))
        await self._recovers()

    def _note_those_who_linger(self) -> None:
        if self._history.job_state == "finished":
            for task in sorted(worker.task for worker in self._rig.running):
                news = f"task {task} did not exit, though the job had finished"
                self._history.events.append(Event(self._rig.clock(), "lingered", news, task))

    def _can_go_on(self, planned: Planned) -> bool:
        return self._over or self._injector.is_ready(planned)

    async def _recovers(self) -> bool:
        history, clock = self._history, self._rig.clock
        if self._striking:
            await asyncio.wait(self._striking)
        history.calm_since = calm = clock()
        # The checker reads the whole history, so it is given only what can still matter.
        since = len(history.operations)
        older = [each for each in history.operations if each.end is None or each.kind in _ENDS]
        older += [each for each in history.operations if each.round][-1:]
        deadline, furthest = calm + self._terms.patience, _headway([])
        while clock() < deadline and history.job_state != "failed":
            recent = replace(history, operations=older + history.operations[since:])
            if not any(progress(recent)) and not (self._over and self._rig.running):
                return True
            if history.must_finish and (now := _headway(history.operations[since:])) > furthest:
                deadline, furthest = clock() + self._terms.patience, now
            await asyncio.sleep(_CHECK_INTERVAL)
        self._note_those_who_linger()
        return False

    async def _follow_the_job(self) -> None:
        while True:
            if crash := self._rig.crash:
                self._history.job_state, self._history.job_reason = "failed", crash
            elif status := await self._rig.status():
                self._history.job_state, self._history.job_reason = status.state, status.reason
                if (size := status.group_size) > self._plan.group_size:
                    raise StartError(f"the program has groups of {size}; give --group-size {size}")
            await asyncio.sleep(_CHECK_INTERVAL)

    async def _keep_running(self, tasks: list[int]) -> None:
        """The tasks of one group. Without groups, that is one task."""
        restarts = Restarts(sys.maxsize)
        while tasks and not self._over:
            started = self._rig.clock()
            workers = [await self._rig.start(self._plan, task) for task in tasks]
            async with alongside(routine=(StartError,)) as background:
                exits = [background.start(self._see_out(each)) for each in workers]
                background.start(end_mates(workers, self._plan.stop_timeout, lambda: self._over))
                await asyncio.wait(exits)
            if all(each.followed_a_mate for each in workers):
                self._check_testable(workers[0])
            if not any(each.may_fail for each in workers):
                await asyncio.sleep(restarts.next_delay(self._rig.clock() - started) or 0)
            tasks = [each.task for each in workers if not each.done]
            await until(partial(self._injector.struck.isdisjoint, tasks), math.inf)

    async def _see_out(self, worker: Worker) -> None:
        await worker.exit()
        if not worker.followed_a_mate:
            self._check_testable(worker)
        if not worker.may_fail:
            await self._rig.report_exit(worker)

    def _check_testable(self, worker: Worker) -> None:
        if self._rig.refusal:
            raise StartError(self._rig.refusal)
        if not (self._history.faults or worker.done or self._over):
            assert worker.returncode is not None
            last_lines = worker.output.strip().splitlines()[-_LINES_SHOWN:]
            for line in last_lines:
                self._say(f"[task {worker.task}] {line}")
            remedy = (
                "make it run under coordsvc run first"
                if worker.connection or worker.returncode
                else "it must join the job with coordsvc_client.connect()"
            )
            ending = describe_exit(worker.returncode)
            raise StartError(f"task {worker.task} {ending} before any fault; {remedy}")

    def _announce(self, fault: Fault) -> None:
        self._fired += 1
        self._say(f"{fault.start:6.1f} s  {fault}")


def _headway(operations: list[Operation]) -> tuple[int, int]:
    """The highest step, and how many set-up barriers were passed. Doing either again adds none."""
    step = max((each.round.step for each in operations if each.round), default=-1)
    return step, len({each.use for each in operations if each.kind == "setup" and each.release})
