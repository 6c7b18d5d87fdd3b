"""A task may be left out of a release only if something has happened to it.

A task can learn of the cause long after the others have gone on, as a frozen one does. So the cause
is looked for between its admission and the first moment at which it must have known. What has
happened to one task of a group is a cause for all of them.
"""

import math
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator

from coordsvc.chaos.record.history import CANCELLED, OK, History, Operation, by_task
from coordsvc_proto import limits
from coordsvc_proto.taskset import group_of

_CAUSES = ("connect", "disconnect", "exit", "leave", "drop_out")
_CLOCK_SLACK = 0.01  # The coordinator's timers count whole milliseconds.
_LOG_DELAY = 1.0


def left_out_without_cause(history: History) -> Iterator[str]:
    causes, checked = _Causes(history), set()
    for each in history.operations:
        number, departed = each.departures
        for task in departed:
            group = group_of(task, history.group_size)
            if (key := (number, group, each.kind, each.use)) not in checked:
                checked.add(key)
                if not any(causes.explain(mate, number, each) for mate in group):
                    yield f"{each} was released without task {task}, which had no cause to drop out"


class _Causes:
    def __init__(self, history: History) -> None:
        self._admissions = by_task(each for each in history.operations if each.round)
        self._times: defaultdict[int, list[float]] = defaultdict(list)
        self._exclusions: list[float] = []
        self._told: dict[tuple[int, int], float] = {}
        self._timeouts: Counter[int] = Counter()
        for each in history.operations:
            self._take(each)
        for event in history.events:
            if event.event == "dropped_out" and event.message.endswith("an operator excluded it"):
                assert event.task is not None
                self._times[event.task] += (event.time, event.time - _LOG_DELAY)
        for times in (self._exclusions, *self._times.values()):
            times.sort()

    def explain(self, task: int, number: int, seen: Operation) -> bool:
        """Whether the task had a cause to drop out, of round `number` or since."""
        admissions = self._admissions[task]
        index = bisect_right(admissions, number, key=_round_number)
        since = admissions[index - 1].start if index else -math.inf
        index = bisect_right(admissions, seen.ended, key=lambda each: each.start)
        until = admissions[index].ended if index < len(admissions) else math.inf
        if seen.kind != "side":
            until = min(until, self._told.get((task, number), math.inf))
        return (
            _any_between(self._times[task], since, until)
            or _any_between(self._exclusions, since, seen.ended + _CLOCK_SLACK)
            or self._timeouts[number] > limits.MAX_MISSED_TIMEOUTS
        )

    def _take(self, each: Operation) -> None:
        is_wait = each.kind in ("begin_loop", "barrier")
        if each.kind in _CAUSES or (is_wait and each.outcome in (CANCELLED, "PREEMPTED")):
            self._times[each.task] += (each.start, each.end or each.start)
        # A deadline stands if its caller drops out, and goes with a release.
        deadline = each.excludes_at
        if deadline is not None and (each.outcome != OK or each.ended + _CLOCK_SLACK >= deadline):
            self._exclusions.append(deadline)
        if each.kind == "barrier" and each.use is not None:
            if each.outcome == "UNSYNCED":
                self._told.setdefault((each.task, each.use[0]), each.ended)
            self._timeouts[each.use[0]] += each.outcome == "BARRIER_TIMEOUT"


def _round_number(admission: Operation) -> int:
    assert admission.round is not None
    return admission.round.number


def _any_between(times: list[float], since: float, until: float) -> bool:
    index = bisect_left(times, since)
    return index < len(times) and times[index] <= until
