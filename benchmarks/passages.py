"""Turns the tasks' clocks into round times, and proves that each barrier held every task back.

Linux has one monotonic clock for all processes, so their times can be compared.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from benchmarks.processes import require


class Passage(NamedTuple):
    """One use of a barrier, by some of its tasks."""

    tasks: int
    last_in: float
    first_out: float
    last_out: float


def passages(times: Sequence[Sequence[float]]) -> list[Passage]:
    """Each task gives the time at which it began, and then that of each release."""
    moments = pairwise(zip(*times, strict=True))
    return [Passage(len(times), max(before), min(after), max(after)) for before, after in moments]


def round_times(by_process: Sequence[Sequence[Passage]], tasks: int) -> list[float]:
    """From the last task's release to its next.

    The first use only starts the clock. The final one is left out, since no arrivals compete with
    its releases.
    """
    ends = []
    for parts in zip(*by_process, strict=True):
        counts, last_ins, first_outs, last_outs = zip(*parts, strict=True)
        require(sum(counts) == tasks, f"{sum(counts)} of {tasks} tasks passed a barrier")
        require(min(first_outs) >= max(last_ins), "a task passed before all had arrived")
        ends.append(max(last_outs))
    return [later - earlier for earlier, later in pairwise(ends[:-1])]
