"""How long a call may wait for others to share its message. It does no I/O.

A barrier of all tasks cannot release before this relay's last member has arrived, so holding the
others until then costs nothing. The relay is not told who is a member. It expects every task of the
job, until it has seen such a barrier release without that task.
"""

import math
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any

from coordsvc_proto import coordinator_pb2 as pb

LONG = 0.1
"""For what delays nobody. A host's tasks trickle in over tens of milliseconds if it is busy."""
SHORT = 0.002
"""For what may."""
# A call that is held must not be taken for a straggler.
_SHARE_OF_A_TIMEOUT = 0.1


@dataclass(slots=True, eq=False)
class _Job:
    name: str
    tasks: int = 0
    expected: OrderedDict[int, int] = field(default_factory=OrderedDict)
    """The slots that have yet to arrive, and since which tick, oldest first."""
    aside: set[int] = field(default_factory=set)
    """Those of them that have an arrival at a side barrier in this batch."""

    def stop_expecting(self, slot: int) -> None:
        self.expected.pop(slot, None)
        self.aside.discard(slot)


@dataclass(slots=True)
class _Task:
    job: _Job
    wait: int = 0
    """The id of its open call at begin_loop, or at an in-round or set-up barrier."""
    ends_round: bool = False
    """If that call's barrier releases, the task waits at begin_loop, under the next id."""
    waits_for_all_since: int = 0
    called_at: float = -math.inf
    in_step_at: float = -math.inf
    """When it called the last barrier of all that it has passed. No later timeout began earlier."""


class BatchingPolicy:
    def __init__(self) -> None:
        self._jobs: dict[str, _Job] = {}
        self._tasks: dict[int, _Task] = {}
        self._with_asides: set[_Job] = set()
        self._tick = 0

    def on_hello(self, slot: int, hello: pb.Hello) -> None:
        if hello.HasField("task_id") and slot not in self._tasks:
            job = self._jobs.setdefault(hello.job, _Job(hello.job))
            job.tasks += 1
            job.expected[slot] = self._tick
            self._tasks[slot] = _Task(job)

    def on_gone(self, slot: int) -> None:
        if (task := self._tasks.pop(slot, None)) is not None:
            task.job.stop_expecting(slot)
            task.job.tasks -= 1
            if not task.job.tasks:
                del self._jobs[task.job.name]

    def on_call(self, slot: int, call: pb.Call, kind: str | None, now: float) -> float:
        """Seconds for which the batch may be held, now that it has this call."""
        if (task := self._tasks.get(slot)) is None:
            return 0.0
        job = task.job
        if kind in ("barrier", "begin_loop", "setup_barrier"):
            request = getattr(call, kind)
            of_all = kind == "begin_loop" or not request.HasField("tasks")
            self._tick += 1
            task.wait, task.waits_for_all_since = call.id, self._tick * of_all
            task.ends_round = kind == "barrier" and request.HasField("begin_loop")
            job.stop_expecting(slot)
            task.called_at = now - call.waited
            urgent = kind != "setup_barrier" and _may_soon_exclude(request, now - task.in_step_at)
            seconds = _within_timeout(LONG if of_all and not urgent else SHORT, request)
        elif kind == "side_barrier":
            if slot in job.expected:
                job.aside.add(slot)
                self._with_asides.add(job)
            seconds = _within_timeout(LONG, call.side_barrier)
        elif kind == "report":
            seconds = LONG
        elif kind == "wait_departure" or (kind == "cancel" and not call.cancel.drop_out):
            seconds = SHORT
        else:
            return 0.0
        return seconds if len(job.expected) > len(job.aside) else 0.0

    def on_answer(self, slot: int, call_id: int, is_release: bool) -> None:
        task = self._tasks.get(slot)
        if task is None or not call_id or task.wait != call_id:
            return
        if is_release and task.waits_for_all_since:
            task.in_step_at = task.called_at
        expected = task.job.expected
        while is_release and expected:
            absent, since = next(iter(expected.items()))
            if since >= task.waits_for_all_since:
                break
            task.job.stop_expecting(absent)
        if is_release and task.ends_round:
            self._tick += 1
            task.wait, task.waits_for_all_since, task.ends_round = call_id + 1, self._tick, False
        else:
            task.wait = 0
            expected[slot] = self._tick

    def on_sent(self) -> None:
        while self._with_asides:
            self._with_asides.pop().aside.clear()


def _may_soon_exclude(request: pb.Barrier | pb.BeginLoop, longest_run: float) -> bool:
    """Its timeout runs from the job's first arrival, which the relay may not have seen."""
    return (
        request.on_timeout == pb.ON_TIMEOUT_EXCLUDE
        and request.HasField("timeout")
        and longest_run > request.timeout * (1 - 2 * _SHARE_OF_A_TIMEOUT)
    )


def _within_timeout(seconds: float, request: Any) -> float:
    if request.HasField("timeout") and (share := request.timeout * _SHARE_OF_A_TIMEOUT) < seconds:
        return float(share)
    return seconds
