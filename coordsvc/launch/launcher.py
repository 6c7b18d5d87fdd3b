"""Runs some or all of a job's workers until the job is over."""

import asyncio
import logging
import signal
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from coordsvc.background import alongside
from coordsvc.launch.blame import Blame
from coordsvc.launch.groups import by_group, group_of, with_mates
from coordsvc.launch.hangs import Hangs
from coordsvc.launch.mates import end_mates
from coordsvc.launch.output import Write
from coordsvc.launch.plan import Plan
from coordsvc.launch.process import StartError
from coordsvc.launch.remote_job import SHORTEST_HOLD, RemoteJob
from coordsvc.launch.restarts import Restarts
from coordsvc.launch.run import Run
from coordsvc.launch.site import Site, ThisMachine
from coordsvc.launch.stragglers import Stragglers
from coordsvc.launch.verdict import OWN_IDS, Fates, conclude, first_story
from coordsvc.output import write_lines
from coordsvc_client import AccessDenied
from coordsvc_proto.net.address import Address
from coordsvc_proto.status import JobStatus
from coordsvc_proto.taskset import TaskSet

_log = logging.getLogger("coordsvc.launcher")

_POLL_INTERVAL = 1.0
_POLLS_A_SECOND = 50  # By all of a job's launchers together.
_STOPS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
WARNINGS = (signal.SIGUSR1, signal.SIGUSR2)
# Slurm sends SIGTERM twice, some milliseconds apart, and that is not a user's second request.
_ECHO_SECONDS = 2.0
_ROUTINE = (StartError, AccessDenied)


class Launcher:
    def __init__(
        self,
        plan: Plan,
        addresses: list[Address],
        write: Write = write_lines,
        site: Site | None = None,
    ) -> None:
        self.runs: dict[int, Run] = {}
        """The workers that are running, by task id."""
        self._plan = plan
        self._write = write
        self._site = site or ThisMachine()
        self._no_more_restarts = asyncio.Event()
        self._job = RemoteJob(plan.job, addresses, plan.credentials, self._end_restarts)
        self._starts: dict[Run, asyncio.Timeout] = {}
        launchers = plan.num_tasks / len(plan.task_ids)
        self._poll_interval = max(_POLL_INTERVAL, launchers / _POLLS_A_SECOND)
        self._incarnations_before: dict[int, int] = {}
        self._last_exits: dict[int, str] = {}
        self._fates = Fates()
        self._stop_signal: int | None = None
        self._stop_heard = 0.0

    async def run(self) -> int:
        """Returns the exit status, which is 0 only if the job has finished."""
        with self._hearing_signals():
            if status := await self._job.status():
                self._incarnations_before = {
                    task_id: task.incarnation for task_id, task in status.tasks.items()
                }
            if self._job.over:
                _log.warning(
                    "job %r is over already; to run it again, choose another --job, "
                    "or free the name with coordsvc delete",
                    self._job.name,
                )
            else:
                if self._job.answered:
                    await self._check_in()
                await self._run_workers()
                await self._wait_for_other_hosts()
            return conclude(self._job, self._fates, self._stop_signal, strict=self._plan.strict)

    @contextmanager
    def _hearing_signals(self) -> Iterator[None]:
        loop = asyncio.get_running_loop()
        in_main_thread = threading.current_thread() is threading.main_thread()
        before = {each: signal.getsignal(each) for each in (*_STOPS, *WARNINGS) if in_main_thread}
        # One that is ignored, as SIGHUP is under nohup, stays ignored.
        heard = [each for each in before if before[each] is not signal.SIG_IGN]
        for number in heard:
            loop.add_signal_handler(number, self._stop if number in _STOPS else self._warn, number)
        try:
            yield
        finally:
            for number in heard:
                loop.remove_signal_handler(number)
                signal.signal(number, before[number] or signal.SIG_DFL)

    async def _run_workers(self) -> None:
        groups = by_group(self._plan.task_ids, self._plan.group_size)
        async with alongside(self._watch(), routine=_ROUTINE) as background:
            await asyncio.wait([background.start(self._keep_running(each)) for each in groups])

    async def _keep_running(self, task_ids: Sequence[int]) -> None:
        """The tasks of one group that run here. Without groups, that is one task."""
        plan = self._plan
        budgets = {each: Restarts(plan.max_restarts) for each in task_ids}
        blame = Blame(self._job, group_of(task_ids[0], plan.group_size))
        while budgets and not self._no_more_restarts.is_set():
            runs = await self._run_together([Run(each, self._write) for each in budgets])
            if plan.group_size > 1 and any(run.outcome.task_state != "done" for run in runs):
                await self._check_in()
                await blame.assign(runs)
            runs.sort(key=lambda run: bool(run.follows))
            for run in runs:
                if not await self._is_wanted_back(run):
                    del budgets[run.task_id]
            runs = [run for run in runs if run.task_id in budgets]
            if runs and not self._no_more_restarts.is_set():
                if (delay := self._charge(runs, budgets)) is None:
                    self._give_up(runs[0], TaskSet.of(budgets.keys() - {runs[0].task_id}))
                    return
                await self._pause(delay)

    def _charge(self, runs: Sequence[Run], budgets: Mapping[int, Restarts]) -> float | None:
        """The delay before they restart. None if the first, which is the cause, may not."""
        delays = []
        for run in runs:
            restarts = budgets[run.task_id]
            if not (run.code or run.outcome.task_state or run.follows):
                _log.warning("%s, and had not joined the job", run.news)
                return None
            advanced, preempted = run.outcome.advanced, run.was_preempted
            delay = restarts.next_delay(
                run.age, advanced=advanced, preempted=preempted, follows=run.follows
            )
            if delay is None:
                _log.error("%s, and has used up %s", run.news, restarts.limit)
                return None
            delays.append(delay)
        for run in runs:
            _log.warning("%s; %s in %.1f s", run.news, budgets[run.task_id].latest, max(delays))
        return max(delays)

    def _give_up(self, run: Run, mates: TaskSet) -> None:
        self._fates.given_up[run.task_id] = run
        if mates:
            _log.error("giving up on %s too, as a group cannot go on without %s", mates, run.label)

    async def _run_together(self, runs: Sequence[Run]) -> list[Run]:
        """Returns those that were started, once they have all exited."""
        is_ending = False

        async def see_through(run: Run) -> None:
            nonlocal is_ending
            if is_ending or self._no_more_restarts.is_set() or not await self._start(run):
                return
            await self._see_out(run)
            mates = [each for each in runs if each is not run]
            if mates and run.outcome.task_state != "done" and not is_ending:
                is_ending = True
                self._call_off_starts(mates)
                if self._stop_signal is None:
                    background.start(end_mates(run, mates, self._job, self._plan.stop_timeout))

        async with alongside(routine=_ROUTINE) as background:
            await asyncio.wait([background.start(see_through(run)) for run in runs])
        return [run for run in runs if run.has_exited]

    async def _start(self, run: Run) -> bool:
        """False if the start is called off while the worker waits for room."""
        plan, site, address = self._plan, self._site, self._job.address
        environment = plan.worker_environment(address, run.task_id, run.launch_id, site.inherited)
        with suppress(TimeoutError):
            async with asyncio.timeout(None) as deadline:
                self._starts[run] = deadline
                try:
                    run.process = await site.start(plan.command, environment, run.label, run.write)
                    return True
                finally:
                    self._starts.pop(run, None)
        return False

    def _end_restarts(self) -> None:
        self._no_more_restarts.set()
        self._call_off_starts(list(self._starts))

    def _call_off_starts(self, runs: Sequence[Run]) -> None:
        for run in runs:
            if deadline := self._starts.pop(run, None):
                deadline.reschedule(0)

    async def _see_out(self, run: Run) -> None:
        process, task_id = run.process, run.task_id
        self.runs[task_id] = run
        if self._stop_signal is not None:  # It came just as the worker started.
            process.ask_to_stop(self._stop_signal)
        try:
            await run.wait()
            run.outcome = await self._job.report_exit(task_id, run.launch_id, run.cause_of_exit)
        finally:
            del self.runs[task_id]
            await process.clean_up()
        if run.outcome.task_state:
            self._last_exits[task_id] = run.cause_of_exit

    async def _is_wanted_back(self, run: Run) -> bool:
        """Notes its fate, if it is not."""
        fates, task_id, state = self._fates, run.task_id, run.outcome.task_state
        if state == "done":
            fates.done.add(task_id)
        elif not state and await self._is_taken(task_id):
            _log.error("%s, and another process has taken its id; %s", run.news, OWN_IDS)
            fates.taken.add(task_id)
            return False
        elif not self._no_more_restarts.is_set():
            return True
        if run.code:
            _log.warning("%s", run.news)
            ours = run.stopped_because or self._stop_signal is not None
            has_failed = run.failed_first or (state in ("done", "failed") and not ours)
            if has_failed and not run.follows:
                fates.failed_afterwards[task_id] = run
        return False

    async def _is_taken(self, task_id: int) -> bool:
        """Whether the task, which the worker that just exited did not hold, is someone else's."""
        if self._no_more_restarts.is_set() or not self._job.answered or self._job.absent:
            return False
        status = await self._job.status()
        if status is None or (task := status.tasks.get(task_id)) is None:
            return False
        # One that was there before this launcher is what it came to replace, and may be dead.
        came_since = task.incarnation != self._incarnations_before.get(task_id)
        return came_since and task.state in ("synced", "unsynced", "done") and not task.reconnecting

    @property
    def _given_up(self) -> TaskSet:
        """Whole groups, since a mate that runs elsewhere is of no use either."""
        return with_mates(self._fates.given_up, self._plan.group_size)

    async def _check_in(self) -> JobStatus | None:
        ours = TaskSet.of(self._plan.task_ids) - self._given_up
        return await self._job.check_in(ours, max(SHORTEST_HOLD, 3 * self._poll_interval))

    async def _watch(self) -> None:
        """A frozen or stuck worker does not exit by itself, so the coordinator has to be asked."""
        job, was_known = self._job, bool(self._job.state)
        hangs, group_size = Hangs(job, self.runs, self._plan), self._plan.group_size
        while not await self._pause(self._poll_interval):
            if summary := await self._check_in():
                was_known = True
                if summary.group_size > group_size:
                    group_size = summary.group_size
                    _log.warning(
                        "job %r has groups of %d tasks; give --group-size %d to restart each whole",
                        *(job.name, group_size, group_size),
                    )
                hangs.stop_the_overdue()
                await self._abort_if_stranded(summary)
            elif was_known and job.absent:
                was_known = False
                _log.warning(
                    "the coordinator has forgotten job %r; workers that exit are restarted into "
                    "a new job of that name",
                    job.name,
                )
        if self._stop_signal is None:
            stragglers = Stragglers(job, self.runs, self._last_exits, self._plan)
            await stragglers.see_off(self._poll_interval)

    async def _abort_if_stranded(self, job: JobStatus) -> None:
        """The others must not wait for ever for workers that are given up on."""
        if not (given_up := self._given_up) or self._job.over:
            return
        if not job.round and given_up.bounds[0] < job.num_tasks:
            need = f"the job needs all of {TaskSet.below(job.num_tasks)} to start"
        elif job.num_tasks and job.max_tasks - len(given_up) < job.min_tasks:
            need = f"min_tasks is {job.min_tasks}"
        elif job.synced + len(given_up) == job.max_tasks and await self._all_wait_for_a_task():
            need = "the others cannot train without a worker, or without a server for each shard"
        else:
            return
        story = first_story(self._fates.given_up)
        await self._job.abort(f"the launcher has given up on {given_up}, and {need}; {story}")

    async def _all_wait_for_a_task(self) -> bool:
        """As those of `train_ps` report."""
        job = await self._job.status()
        synced = [each for each in job.tasks.values() if each.state == "synced"] if job else []
        return bool(synced) and all(each.role and each.metrics.get("waiting") for each in synced)

    async def _wait_for_other_hosts(self) -> None:
        if await self._check_in() and self._fates.done and await self._shares_the_job():
            if not self._no_more_restarts.is_set():
                _log.info("the workers here have ended; waiting for other launchers' workers")
            while not self._job.absent and not await self._pause(self._poll_interval):
                await self._check_in()

    async def _shares_the_job(self) -> bool:
        ours = TaskSet.of(self._plan.task_ids)
        if self._fates.taken or TaskSet.below(self._plan.num_tasks) - ours:
            return True
        status = None if self._job.over else await self._job.status()
        return status is not None and any(each not in ours for each in status.tasks)

    def _warn(self, number: int) -> None:
        _log.warning("passing %s on to the workers", signal.Signals(number).name)
        for run in self.runs.values():
            run.process.ask_to_stop(number)

    def _stop(self, number: int) -> None:
        now = asyncio.get_running_loop().time()
        if self._stop_signal is not None:
            if number != signal.SIGTERM or now > self._stop_heard + _ECHO_SECONDS:
                self._kill_workers()
            return
        self._stop_signal, self._stop_heard = number, now
        _log.warning(
            "passing %s on to the workers; another, or %g s, kills them",
            *(signal.Signals(number).name, self._plan.stop_timeout),
        )
        self._end_restarts()
        self._job.hurry()
        for run in self.runs.values():
            run.process.ask_to_stop(number)
        asyncio.get_running_loop().call_later(self._plan.stop_timeout, self._kill_workers)

    def _kill_workers(self) -> None:
        for run in self.runs.values():
            run.process.signal(signal.SIGKILL)

    async def _pause(self, seconds: float) -> bool:
        """Cut short, with True, when the job is over or the launcher is told to stop."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._no_more_restarts.wait()
        return self._no_more_restarts.is_set()
