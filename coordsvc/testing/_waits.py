"""Waits that give up with an account of the job. They run on the testbed's loop."""

import asyncio
import time
from collections.abc import Callable
from typing import NoReturn

from coordsvc.chaos.clock import POLL_INTERVAL, until
from coordsvc.chaos.inject.worker import Worker
from coordsvc.chaos.record.history import OK
from coordsvc.testing._points import Point
from coordsvc.testing._process import describe
from coordsvc.testing._testbed import Testbed
from coordsvc_client import JobStatus

__tracebackhide__ = True  # pytest then shows the test's own line.
_LONGEST_PAUSE = 0.1  # A question costs milliseconds of the CPU time that the workers need.


class Waits:
    def __init__(self, testbed: Testbed) -> None:
        self._rig = testbed.rig
        self._gates = testbed.gates
        self._patience = testbed.patience

    async def for_status(self, condition: Callable[[JobStatus], object], what: str) -> JobStatus:
        deadline, pause = time.monotonic() + self._patience, POLL_INTERVAL
        while True:
            # Read first, since a worker may bring the condition about and then exit.
            hopeless = self._rig.refusal or self._crashed() or self._rig.coordinator.crash
            if (status := await self._rig.status()) is not None and condition(status):
                return status
            if hopeless or time.monotonic() >= deadline or (status and status.state == "failed"):
                await self._give_up(what)
            await asyncio.sleep(pause := min(pause * 1.2, _LONGEST_PAUSE))

    async def for_the_end(self) -> None:
        what = "the job finishes"
        await self.for_status(lambda status: status.state == "finished", what)
        frozen = {worker for worker in self._rig.running if worker.paused}
        if not await until(lambda: set(self._rig.running) <= frozen, self._patience):
            await self._give_up("every worker exits")
        if self._crashed():
            await self._give_up("every worker exits with 0")

    def arm(self, point: Point) -> None:
        self._gates.arm(point)
        worker = self._rig.workers.get(point.task)
        if point.moment == "arrives_at" and worker and worker.in_job and worker.connection:
            for call, _ in worker.connection.open_calls.values():
                if point.matches(call):
                    point.call = call

    async def for_point(self, point: Point) -> None:
        deadline = time.monotonic() + self._patience
        while not await self._has_reached(point):
            if point.call is None and (step := self._passed(point)):
                raise AssertionError(
                    f"it is too late to wait until {point}, as it is in step {step}; check the "
                    "barrier's name, or call cluster.when earlier and keep it for the async with"
                )
            worker = self._rig.workers.get(point.task)
            gone = worker is None or worker.returncode is not None
            if gone or self._crashed() or time.monotonic() >= deadline:
                await self._give_up(str(point))
            await self._make_way(point)
            await asyncio.sleep(POLL_INTERVAL)

    async def _make_way(self, point: Point) -> None:
        """A task that is out of the round cannot arrive until the others have finished it."""
        # Read before the status, so that none of them is in a round that has since admitted it.
        held = [stop for stop in point.held if stop.operation.kind in ("barrier", "side")]
        if held and point.moment == "arrives_at" and (status := await self._rig.status()):
            task = status.tasks.get(point.task)
            if task is None or task.state != "synced":
                self._gates.let_go(point, held)

    async def _has_reached(self, point: Point) -> bool:
        if (call := point.call) is None or point.moment != "arrives_at":
            return call is not None
        status = await self._rig.status()
        if call.end is not None:
            if call.outcome == OK and (point.step is not None or call.kind == "setup"):
                raise AssertionError(
                    f"{point}, but does not wait there: the barrier lacked no other task. "
                    "Use before= or after="
                )
            return False
        name = f"side barrier {call.name}" if call.kind == "side" else call.name
        task = status.tasks.get(point.task) if status else None
        return task is not None and (task.incarnation, task.waiting_at) == (call.incarnation, name)

    def _passed(self, point: Point) -> int | None:
        """The step that the task's present incarnation is in, if that is beyond the point."""
        worker = self._rig.workers.get(point.task)
        if point.step is None or worker is None or worker.connection is None:
            return None
        who = (point.task, worker.connection.incarnation)
        for each in reversed(self._rig.history.operations):
            if each.round is not None and (each.task, each.incarnation) == who:
                return each.round.step if each.round.step > point.step else None
        return None

    def _crashed(self) -> list[Worker]:
        return [each for each in self._rig.workers.values() if each.crashed]

    async def _give_up(self, what: str) -> NoReturn:
        lines = [f"gave up waiting until {what}"]
        lines += filter(None, (self._rig.refusal, self._rig.coordinator.crash))
        if status := await self._rig.status():
            why = f" ({status.reason})" if status.reason else ""
            lines += [f"the job is {status.state}{why}, at step {status.step}", *status.waits]
        for point in self._gates.armed:
            held = sorted({stop.operation.task for stop in point.held})
            lines += [f"task {task} is held still for the point where {point}" for task in held]
        lines += [describe(worker) for _, worker in sorted(self._rig.workers.items())]
        if not self._crashed():
            lines.append(
                f"waits last {self._patience:g} s; pytest.mark.coordsvc(patience=) sets it"
            )
        raise AssertionError("\n  ".join(lines))
