"""The `cluster` fixture's value."""

import os
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import fields, replace
from functools import partial

from coordsvc.chaos.inject.worker import Worker
from coordsvc.chaos.record.history import RoundView
from coordsvc.launch import Plan
from coordsvc.launch.groups import misfit
from coordsvc.testing._points import Moment, Point
from coordsvc.testing._process import Process
from coordsvc.testing._testbed import Testbed
from coordsvc.testing._waits import Waits
from coordsvc_client import JobStatus, TaskStatus

__tracebackhide__ = True  # pytest then shows the test's own line.

Target = int | Process
"""A task's latest process, or an earlier one."""


class Cluster:
    """One job's worker processes. It restarts none of them by itself."""

    def __init__(self, testbed: Testbed) -> None:
        self._testbed = testbed
        self._rig = testbed.rig
        self._waits = Waits(testbed)
        self._strikes = testbed.strikes
        self._plans: dict[int, Plan] = {}

    @property
    def job(self) -> str:
        return self._rig.job

    @property
    def rounds(self) -> list[RoundView]:
        """Every round so far that a worker has heard of, in order."""
        return [view for _, view in sorted(self._rig.history.rounds().items())]

    def __getitem__(self, task: int) -> Process:
        """The task's latest process."""
        return Process(self._testbed, self._worker(task))

    async def start(
        self,
        command: Sequence[object],
        num_tasks: int,
        *,
        tasks: Iterable[int] | None = None,
        min_tasks: int | None = None,
        max_tasks: int | None = None,
        group_size: int = 1,
        env: Mapping[str, object] | None = None,
    ) -> None:
        """Starts a process for each of `tasks`, by default all. Earlier ones are left running."""
        if isinstance(command, str | bytes | os.PathLike) or not command:
            raise TypeError("command must be a list, as in: [sys.executable, 'train.py']")
        ids = list(range(num_tasks) if tasks is None else tasks)
        if not ids or not all(0 <= task < (max_tasks or num_tasks) for task in ids):
            raise ValueError(f"tasks is {ids}; give ids from 0, below num_tasks or max_tasks")
        if not isinstance(group_size, int) or group_size < 1:
            raise ValueError(f"group_size is {group_size!r}; give a whole number from 1 up")
        sizes = {"num_tasks =": num_tasks, "min_tasks =": min_tasks, "max_tasks =": max_tasks}
        if problem := misfit(sizes, "group_size =", group_size):
            raise ValueError(problem)
        plan = Plan(list(map(str, command)), self.job, range(0), num_tasks, min_tasks, max_tasks)
        plan = replace(plan, environment=_as_text(env), group_size=group_size)
        self._plans |= dict.fromkeys(ids, plan)
        await self._start(dict.fromkeys(ids, plan))

    async def kill(self, *targets: Target, report: bool = False) -> None:
        """SIGKILL. With `report`, the coordinator is told at once, as under `coordsvc run`."""
        await self._testbed.run(self._strikes.kill(self._alive(targets), report))

    async def preempt(self, *targets: Target, deadline: float | None = None) -> None:
        """Sends each its `preemption_signal`, or SIGTERM; and SIGKILL after `deadline` seconds."""
        await self._testbed.run(self._strikes.preempt(self._alive(targets), deadline))

    async def pause(self, *targets: Target) -> None:
        """SIGSTOP. Returns when they have stopped."""
        await self._testbed.run(self._strikes.pause(self._alive(targets)))

    async def resume(self, *targets: Target) -> None:
        """SIGCONT."""
        await self._testbed.run(self._strikes.resume(self._alive(targets)))

    async def cut(self, *tasks: int, silent: bool = False) -> None:
        """Until `heal`, their connections are closed and refused, or with `silent` stalled."""
        await self._testbed.run(self._strikes.cut(self._workers(tasks), silent))

    async def cut_links(self, task: int, peer: int | None = None, *, silent: bool = False) -> None:
        """`cut`, for `train`'s data link between `task` and `peer`, or all of `task`'s links."""
        if not self._rig.proxies_data:
            raise RuntimeError(
                "the workers reach each other directly, so their links cannot be cut; mark the "
                "test with pytest.mark.coordsvc(data_links=True)"
            )
        if task == peer:
            raise ValueError(f"task {task} has no link to itself; name another peer, or none")
        workers = self._workers([task] if peer is None else [task, peer])
        await self._testbed.run(self._strikes.cut_links(workers, silent))

    async def heal(self, *tasks: int) -> None:
        """Undoes each `cut` and `cut_links` that named one of them."""
        await self._testbed.run(self._strikes.heal(self._workers(tasks)))

    async def restart(self, *tasks: int, env: Mapping[str, object] | None = None) -> None:
        """Kills those that are alive, and starts each again. `env` adds to that of `start`."""
        if alive := [worker for worker in self._workers(tasks) if worker.alive]:
            await self._testbed.run(self._strikes.kill(alive, report=False))
        plans = {task: self._plans[task] for task in tasks}
        await self._start(
            {
                task: replace(plan, environment={**plan.environment, **_as_text(env)})
                for task, plan in plans.items()
            }
        )

    def when(
        self,
        task: int,
        *,
        before: str | None = None,
        arrives_at: str | None = None,
        after: str | None = None,
        step: int | None = None,
    ) -> AbstractAsyncContextManager[None]:
        """Holds the task at a barrier for the length of an `async with` block.

        The point is watched for from this call on, so the block may come later.
        """
        given: dict[Moment, str | None] = {
            "before": before,
            "arrives_at": arrives_at,
            "after": after,
        }
        named = [(moment, name) for moment, name in given.items() if name is not None]
        if len(named) != 1:
            raise TypeError("name one barrier, as before=, arrives_at= or after=")
        point = Point(task, *named[0], step)
        self._testbed.call(partial(self._waits.arm, point))
        return self._holding(point)

    async def status(self) -> JobStatus | None:
        """None before the first worker has connected, and while the coordinator is down."""
        return await self._testbed.run(self._rig.status())

    async def wait_for(self, task: int, **expected: object) -> TaskStatus:
        """Until the task's status has these values, such as `state="lost"`."""
        if unknown := expected.keys() - (known := [each.name for each in fields(TaskStatus)]):
            raise TypeError(f"a TaskStatus has no {min(unknown)}; choose from {', '.join(known)}")

        def matches(status: JobStatus) -> bool:
            found = status.tasks.get(task)
            return bool(found) and all(getattr(found, key) == expected[key] for key in expected)

        waiting = self._waits.for_status(matches, f"task {task} has {expected}")
        return (await self._testbed.run(waiting)).tasks[task]

    async def wait_until(self, condition: Callable[[JobStatus], object]) -> JobStatus:
        """Until the job's status meets the condition, which is called from another thread."""
        return await self._testbed.run(self._waits.for_status(condition, "the condition holds"))

    async def wait_finished(self) -> None:
        """Until the job has finished, and each worker that was not struck has exited with 0."""
        await self._testbed.run(self._waits.for_the_end())

    @asynccontextmanager
    async def _holding(self, point: Point) -> AsyncIterator[None]:
        try:
            await self._testbed.run(self._waits.for_point(point))
            yield
        finally:
            self._testbed.call_when_the_test_waits(partial(self._testbed.gates.disarm, point))

    async def _start(self, plans: Mapping[int, Plan]) -> None:
        testbed = self._testbed
        testbed.call(testbed.gates.close)
        try:
            for task, plan in plans.items():
                await testbed.run(self._rig.start(plan, task))
        finally:
            testbed.call_when_the_test_waits(testbed.gates.open)

    def _worker(self, target: Target) -> Worker:
        if isinstance(target, Process):
            return target._worker
        if target not in self._rig.workers:
            started = sorted(self._rig.workers) or "none"
            raise LookupError(f"task {target!r} has not been started; those that have: {started}")
        return self._rig.workers[target]

    def _workers(self, targets: Sequence[Target]) -> list[Worker]:
        if not targets:
            raise TypeError("name at least one task")
        return [self._worker(target) for target in targets]

    def _alive(self, targets: Sequence[Target]) -> list[Worker]:
        """A fault that cannot fire must not let its test pass."""
        for worker in (workers := self._workers(targets)):
            if not worker.alive:
                raise AssertionError(f"task {worker.task}'s process has exited already")
        return workers


def _as_text(env: Mapping[str, object] | None) -> dict[str, str]:
    return {name: str(value) for name, value in (env or {}).items()}
