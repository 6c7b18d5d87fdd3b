"""What a run's faults cost, worked out from its history.

A step is committed when a round begins at a higher step than any before it. Every other round was
work to be done again: a lost step.
"""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean

from coordsvc.chaos.inject.schedule import RELAY_KINDS
from coordsvc.chaos.record.history import Fault, History, RoundView


@dataclass(frozen=True)
class Cost:
    fault: Fault
    stall: float | None = None
    """The longest time without a commit, from this fault to the next, less a usual step."""
    rejoin: float | None = None
    """Until the last of its victims was in a round again. None if none had to rejoin, or did."""


@dataclass(frozen=True)
class Figures:
    committed: int
    lost: int
    usual_step: float | None
    goodput: float | None
    """The rate of commits, as a part of the rate in rounds that no fault touched."""
    costs: list[Cost]


def figures(history: History) -> Figures:
    starts = history.round_starts()
    fired = history.fired_faults()
    commits, highest = [time for time, _ in starts[:1]], starts[0][1].step if starts else 0
    for time, view in starts:
        if view.step > highest:
            highest = view.step
            commits.append(time)
    committed = max(len(commits) - 1, 0)
    lost = starts[-1][1].number - starts[0][1].number - committed if starts else 0
    usual = _usual_step(starts, fired)
    # A job that is stuck at the end has no later round to end its stall.
    end = history.stopped_at if history.job_state != "finished" else None
    moments = [*commits, end] if commits and end else commits
    goodput = committed * usual / (moments[-1] - moments[0]) if usual and committed else None
    next_starts = [fault.start for fault in fired[1:]] + [math.inf]
    rejoins = _rejoins(history, starts, fired)
    costs = {
        id(fault): Cost(fault, _stall(moments, fault, next_start, usual), rejoin)
        for fault, next_start, rejoin in zip(fired, next_starts, rejoins, strict=False)
    }
    every = [costs.get(id(fault), Cost(fault)) for fault in history.faults]
    return Figures(committed, lost, usual, goodput, every)


def _usual_step(starts: list[tuple[float, RoundView]], fired: list[Fault]) -> float | None:
    """The mean over undisturbed rounds, among the most members that had any."""
    times = [time for time, _ in starts]
    touched = {
        index
        for fault in fired
        for index in range(
            bisect_right(times, fault.start) - 1, bisect_right(times, fault.end or math.inf)
        )
    }
    by_size = defaultdict(list)
    for index, ((began, this), (ended, following)) in enumerate(pairwise(starts)):
        changed = this.joined or this.departed or following.departed or following.step <= this.step
        if not changed and index not in touched and following.number == this.number + 1:
            by_size[len(this.members)].append(ended - began)
    return fmean(by_size[max(by_size)]) if by_size else None


def _stall(commits: list[float], fault: Fault, until: float, usual: float | None) -> float | None:
    first = max(bisect_right(commits, fault.start) - 1, 0)
    around = commits[first : bisect_left(commits, until) + 1]
    if len(around) < 2:
        return None
    # What is lost before it strikes, or after the next fault does, is another's.
    around[0], around[-1] = max(around[0], fault.start - (usual or 0)), min(around[-1], until)
    return max(max(later - earlier for earlier, later in pairwise(around)) - (usual or 0), 0)


def _rejoins(
    history: History, starts: list[tuple[float, RoundView]], fired: list[Fault]
) -> list[float | None]:
    """By group, since its tasks drop out and rejoin together. A task with no mates is one too."""

    def groups(tasks: Iterable[int]) -> set[int]:
        return {task // history.group_size for task in tasks}

    admissions, strikes = defaultdict(list), defaultdict(list)
    for time, view in starts:
        for group in groups(view.joined):
            admissions[group].append(time)
    for fault in fired:
        for group in groups(fault.tasks):
            strikes[group].append(fault.start)

    drop_outs = defaultdict(list)
    for each in history.operations:
        if each.kind == "connect":
            drop_outs[each.task // history.group_size].append(each.start)
    for event in history.events:
        if event.event in ("lost", "dropped_out") and event.task is not None:
            drop_outs[event.task // history.group_size].append(event.time)

    def was_out(group: int, time: float) -> bool:
        index = bisect_right(admissions[group], time)
        admitted = admissions[group][index - 1] if index else -math.inf
        return any(admitted < each < time for each in drop_outs[group])

    def back_after(group: int, fault: Fault) -> float | None:
        struck = fault.start
        dies = fault.kind.startswith(("kill", "preempt")) and fault.kind not in RELAY_KINDS
        if not dies and was_out(group, struck):
            return None  # It was on its way back from an earlier fault.
        back = _next_after(admissions[group], struck)
        return back - struck if back < _next_after(strikes[group], struck) else None

    return [
        max(filter(None, (back_after(each, fault) for each in groups(fault.tasks))), default=None)
        for fault in fired
    ]


def _next_after(times: list[float], time: float) -> float:
    index = bisect_right(times, time)
    return times[index] if index < len(times) else math.inf
