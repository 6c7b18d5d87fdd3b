"""Runs some or all of a job's workers until the job is over."""

import asyncio
import logging
import os
import secrets
import signal
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeVar

from coordsvc.launch.process import WorkerProcess, describe_exit
from coordsvc.launch.restarts import Restarts
from coordsvc_client import CoordinationError, CoordinatorUnavailable
from coordsvc_client._address import Address
from coordsvc_client._admin import UnknownJob, ask
from coordsvc_proto import admin
from coordsvc_proto.messages import Done
from coordsvc_proto.status import JobStatus
from coordsvc_proto.taskset import TaskSet

_log = logging.getLogger("coordsvc.launcher")
_R = TypeVar("_R")

_ASK_TIMEOUT = 5.0
_POLL_INTERVAL = 0.25
# Workers hear of a failed job at their next call, and their own tracebacks are worth a short wait.
_TIME_TO_NOTICE_FAILURE = 3.0
_OVER = ("finished", "failed")


def fresh_job_name() -> str:
    return f"run-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"


@dataclass(frozen=True)
class Plan:
    command: Sequence[str]
    job: str
    task_ids: range
    num_tasks: int
    min_tasks: int | None = None
    max_tasks: int | None = None
    max_restarts: int = 10
    stop_timeout: float = 30.0
    environment: Mapping[str, str] = field(default_factory=dict)


class Launcher:
    def __init__(self, plan: Plan, addresses: list[Address]) -> None:
        self.processes: dict[int, WorkerProcess] = {}
        """The workers that are running, by task id."""
        self._plan = plan
        self._addresses = addresses
        self._job_state = ""
        self._done: set[int] = set()
        self._given_up: set[int] = set()
        self._no_more_restarts = asyncio.Event()
        self._stop_signal: int | None = None

    async def run(self) -> int:
        """Returns the exit status: 0 exactly when the job has finished."""
        loop = asyncio.get_running_loop()
        stops = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
        # One that is ignored, as SIGHUP is under nohup, stays ignored.
        stops_heard = [each for each in stops if signal.getsignal(each) is not signal.SIG_IGN]
        for number in stops_heard:
            loop.add_signal_handler(number, self._on_signal, number)
        try:
            status = await self._status()
            if status is not None and status.state in _OVER:
                _log.warning(
                    "job %r is over already; to run it again, choose another --job, "
                    "or free the name with coordsvc delete",
                    status.name,
                )
            else:
                await self._run_workers()
            return await self._verdict()
        finally:
            for number in stops_heard:
                loop.remove_signal_handler(number)

    async def _run_workers(self) -> None:
        workers = [asyncio.create_task(self._keep_running(each)) for each in self._plan.task_ids]
        watch = asyncio.create_task(self._stop_a_stranded_job())
        try:
            await asyncio.gather(*workers)
        finally:
            for task in (watch, *workers):
                task.cancel()
            await asyncio.gather(watch, *workers, return_exceptions=True)

    async def _keep_running(self, task_id: int) -> None:
        restarts = Restarts(self._plan.max_restarts)
        while not self._no_more_restarts.is_set():
            started = time.monotonic()
            code, task_state = await self._run_once(task_id)
            news = f"task {task_id} {describe_exit(code)}"
            if task_state == "done":
                self._done.add(task_id)
            if task_state == "done" or self._no_more_restarts.is_set():
                if code:
                    _log.warning("%s", news)
                return
            if code == 0 and not task_state:
                _log.warning("%s, and had not joined the job", news)
                break
            if (delay := restarts.next_delay(time.monotonic() - started)) is None:
                _log.error("%s, and has used up --max-restarts %d", news, restarts.allowed)
                break
            _log.warning(
                "%s; restart %d of %d in %.1f s", news, restarts.used, restarts.allowed, delay
            )
            await self._pause(delay)
        else:
            return
        self._given_up.add(task_id)

    async def _run_once(self, task_id: int) -> tuple[int, str]:
        """The exit status, and the task's state as that process left it."""
        launch_id = secrets.token_hex(8)
        environment = self._environment(task_id, launch_id)
        process = WorkerProcess(self._plan.command, environment, f"task {task_id}")
        self.processes[task_id] = process
        try:
            code = await process.wait()
            report = admin.ReportExitRequest(
                self._plan.job, task_id, launch_id, describe_exit(code)
            )
            outcome = await self._ask(report, admin.ExitOutcome)
        finally:
            del self.processes[task_id]
            await process.clean_up()
        if outcome is None:
            return code, ""
        self._note_job_state(outcome.job_state)
        return code, outcome.task_state

    def _environment(self, task_id: int, launch_id: str) -> dict[str, str]:
        plan = self._plan
        ours = {
            "COORDSVC_ADDRESS": ",".join(map(str, self._addresses)),
            "COORDSVC_JOB": plan.job,
            "COORDSVC_TASK_ID": task_id,
            "COORDSVC_NUM_TASKS": plan.num_tasks,
            "COORDSVC_MIN_TASKS": plan.min_tasks,
            "COORDSVC_MAX_TASKS": plan.max_tasks,
            "COORDSVC_LAUNCH_ID": launch_id,
        }
        return {
            "PYTHONUNBUFFERED": "1",  # Or a killed worker's last lines would die in its buffer.
            **os.environ,
            **plan.environment,
            **{name: str(value) for name, value in ours.items() if value is not None},
        }

    async def _stop_a_stranded_job(self) -> None:
        """Aborts the job if the others would wait for ever for workers that are given up on."""
        cleared = 0
        while not await self._pause(_POLL_INTERVAL):
            given_up = TaskSet.of(self._given_up)
            if len(given_up) == cleared or (status := await self._status()) is None:
                continue
            if not status.round and given_up.bounds[0] < status.num_tasks:
                need = "it cannot start without them"
            elif status.max_tasks - len(given_up) < status.min_tasks:
                need = f"min_tasks is {status.min_tasks}"
            else:
                cleared = len(given_up) if status.num_tasks else cleared
                continue
            reason = f"the launcher has given up on {given_up}, and {need}"
            if await self._ask(admin.AbortJobRequest(self._plan.job, reason), Done):
                self._note_job_state("failed")

    async def _verdict(self) -> int:
        plan = self._plan
        status = await self._status()
        if self._done and len(plan.task_ids) < plan.num_tasks:
            # The job's last workers may be on other hosts.
            while status and status.state not in _OVER and not await self._pause(_POLL_INTERVAL):
                status = await self._status(keep_trying=True)
        if self._job_state == "finished":
            _log.info("job %r finished", plan.job)
            return 0
        if self._stop_signal is not None:
            _log.warning("job %r stopped before its end", plan.job)
            return 128 + self._stop_signal
        if status is None:
            _log.error(
                "job %r did not finish: no coordinator at %s knows it. Workers join it by calling "
                "coordsvc_client.connect()",
                *(plan.job, ",".join(map(str, self._addresses))),
            )
        else:
            _log.error("job %r did not finish: %s", plan.job, status.reason or "no worker is left")
        return 1

    async def _status(self, *, keep_trying: bool = False) -> JobStatus | None:
        request = admin.GetJobRequest(self._plan.job)
        while True:
            try:
                status = await asyncio.to_thread(
                    ask, self._addresses, request, JobStatus, _ASK_TIMEOUT
                )
            except UnknownJob:
                return None
            except CoordinatorUnavailable:
                if not keep_trying or await self._pause(_POLL_INTERVAL):
                    return None
            else:
                self._note_job_state(status.state)
                return status

    async def _ask(self, command: admin.Command, kind: type[_R]) -> _R | None:
        try:
            return await asyncio.to_thread(ask, self._addresses, command, kind, _ASK_TIMEOUT)
        except CoordinationError:
            return None  # The workers wait for a coordinator themselves, and say so.

    def _note_job_state(self, state: str) -> None:
        if self._job_state in _OVER:
            return
        self._job_state = state
        if state in _OVER:
            self._no_more_restarts.set()
        if state == "failed":
            loop = asyncio.get_running_loop()
            loop.call_later(_TIME_TO_NOTICE_FAILURE, self._stop_workers, signal.SIGTERM)

    def _on_signal(self, number: int) -> None:
        if self._stop_signal is not None:
            self._signal_workers(signal.SIGKILL)
            return
        self._stop_signal = number
        _log.warning(
            "passing %s on to the workers; another, or %g s, kills them",
            *(signal.Signals(number).name, self._plan.stop_timeout),
        )
        self._stop_workers(number)

    def _stop_workers(self, number: int) -> None:
        self._no_more_restarts.set()
        self._signal_workers(number)
        loop = asyncio.get_running_loop()
        loop.call_later(self._plan.stop_timeout, self._signal_workers, signal.SIGKILL)

    def _signal_workers(self, number: int) -> None:
        for process in self.processes.values():
            process.signal(number)

    async def _pause(self, seconds: float) -> bool:
        """Cut short, with True, when the job is over or the launcher is told to stop."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._no_more_restarts.wait(), seconds)
        return self._no_more_restarts.is_set()
