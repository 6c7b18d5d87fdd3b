"""The workers that still run when their job is over: whom to stop, and whom to wait for."""

import asyncio
import logging
import signal
import time
from collections import defaultdict
from collections.abc import Mapping

from coordsvc.launch.remote_job import RemoteJob
from coordsvc.launch.site import Worker
from coordsvc_proto.status import TaskStatus
from coordsvc_proto.taskset import TaskSet

_log = logging.getLogger("coordsvc.launcher")

# Workers hear of the end at their next call, and their own last words are worth a short wait.
_TIME_TO_NOTICE = 3.0
_UNCONNECTED = "not connected"


class Stragglers:
    def __init__(
        self,
        job: RemoteJob,
        processes: Mapping[int, Worker],
        last_exits: Mapping[int, str],
        stop_timeout: float,
    ) -> None:
        self._job = job
        self._processes = processes
        self._last_exits = last_exits
        self._stop_timeout = stop_timeout
        self._tasks: Mapping[int, TaskStatus] = {}
        self._kill_at: dict[int, float] = {}
        self._last_said = ""

    async def see_off(self, interval: float) -> None:
        """Returns when only workers that are done are left, since those are never stopped."""
        await self._refresh()  # At once: the job may be deleted soon after its end.
        await asyncio.sleep(_TIME_TO_NOTICE)
        while True:
            await self._refresh()
            states = {task_id: self._state(task_id) for task_id in self._processes}
            if self._tasks or self._job.answered:  # Otherwise any of them may be done.
                self._stop([each for each, state in states.items() if self._must_stop(each, state)])
            self._say_who_is_awaited(states)
            if all(state == "done" for state in states.values()):
                return
            await asyncio.sleep(interval)

    async def _refresh(self) -> None:
        status = await self._job.status()
        if status is not None and status.state == self._job.state:  # Else the name was reused.
            self._tasks = status.tasks

    def _state(self, task_id: int) -> str:
        if (task := self._tasks.get(task_id)) is None:
            return _UNCONNECTED if self._tasks else "state unknown"
        # A restarted worker that comes too late cannot connect, so the loss is its forerunner's.
        last_exit = self._last_exits.get(task_id)
        if task.state == "lost" and last_exit and (task.last_error or "").endswith(last_exit):
            return _UNCONNECTED
        return task.state

    def _must_stop(self, task_id: int, state: str) -> bool:
        if state == "done":
            return False
        return state == "lost" or self._job.state == "failed" or task_id in self._kill_at

    def _stop(self, task_ids: list[int]) -> None:
        now = time.monotonic()
        if fresh := [each for each in task_ids if each not in self._kill_at]:
            _log.warning(
                "job %r has %s; stopping %s%s with SIGTERM, and with SIGKILL after %g s",
                self._job.name,
                self._job.state,
                TaskSet.of(fresh),
                "" if self._job.state == "failed" else " (lost)",
                self._stop_timeout,
            )
        for task_id in fresh:
            self._kill_at[task_id] = now + self._stop_timeout
            self._processes[task_id].ask_to_stop(signal.SIGTERM)
        for task_id in task_ids:
            if now >= self._kill_at[task_id]:
                self._processes[task_id].signal(signal.SIGKILL)

    def _say_who_is_awaited(self, states: Mapping[int, str]) -> None:
        by_state = defaultdict(list)
        for task_id, state in sorted(states.items()):
            if state == "done" or task_id not in self._kill_at:
                by_state[state].append(task_id)
        awaited = " and ".join(f"{TaskSet.of(ids)} ({state})" for state, ids in by_state.items())
        if awaited and awaited != self._last_said:
            job = self._job
            _log.info("job %r has %s; waiting for %s to exit", job.name, job.state, awaited)
        self._last_said = awaited
