"""The log of the steps that training workers begin, and the progress that it shows."""

import json
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from benchmarks.processes import require

LOG = "steps.jsonl"
STEP_SECONDS = 0.1
SHARDS, SHARD_SECONDS = 2, 0.25
"""Of the goodput section's trainer."""
PS_MEGABYTES = 8


class Begun(NamedTuple):
    time: float
    step: int
    world_size: int
    task: int
    pid: int

    def line(self) -> bytes:
        return f"{json.dumps(self)}\n".encode()


class Progress(NamedTuple):
    seconds: float
    steps: int
    redone: int
    """Steps that a task began although it had begun them before, for the task with the most."""


def pid_file(directory: Path, task: int) -> Path:
    return directory / f"{task}.pid"


def read_log(directory: Path) -> list[Begun]:
    whole_lines = (directory / LOG).read_text().split("\n")[:-1]
    return sorted(Begun(*json.loads(line)) for line in whole_lines)


def progress_between(log: Sequence[Begun], start: float, end: float) -> Progress:
    """Measured from the moments at which a new step was first begun, so that no step is cut."""
    first, last = (
        max((each for each in log if each.time <= moment), key=lambda each: each.step)
        for moment in (start, end)
    )
    require(last.step > first.step, f"no new step was begun in {end - start:.0f} s")
    reached: dict[int, int] = {}
    redone: Counter[int] = Counter()
    for each in log:
        if each.step > reached.get(each.task, -1):
            reached[each.task] = each.step
        elif start < each.time <= end:
            redone[each.task] += 1
    most_redone = max(redone.values(), default=0)
    return Progress(last.time - first.time, last.step - first.step, most_redone)


def longest_pause(log: Sequence[Begun], start: float, end: float) -> float:
    """Of those that end in this period, between a step's end and that process's next step."""
    pauses = [
        later - earlier - STEP_SECONDS
        for pid in {each.pid for each in log}
        for earlier, later in pairwise(each.time for each in log if each.pid == pid)
        if start < later <= end
    ]
    require(pauses, f"no step was begun in {end - start:.0f} s")
    return max(pauses)
