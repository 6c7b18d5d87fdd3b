"""What every system trains, and how its inner steps are timed."""

import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, NamedTuple

from benchmarks.steps import LOG, STEP_SECONDS, Begun

MEMBERS = 3
LEAF_SHAPE = (500, 1000)
PORT = 8479


class Plan(NamedTuple):
    leaves: int
    window: int
    delay: int
    fragments: int = 2
    compress: Literal["int8"] | None = None
    pace: Literal["equal", "adaptive"] = "equal"
    slowness: int = 1
    """Of the last member."""
    moments: int = 0
    """The size of the local state, in models. Only a copy touches it."""

    @property
    def megabytes(self) -> float:
        return self.leaves * math.prod(LEAF_SHAPE) * 4 / 1e6


class Accelerator:
    """Stands for one: whatever is done in a step, it sleeps for the rest of the step's time."""

    def __init__(self, directory: str, task: int, plan: Plan) -> None:
        self._log = os.open(Path(directory, LOG), os.O_WRONLY | os.O_APPEND)
        self._task = task
        self._seconds = STEP_SECONDS * (plan.slowness if task == MEMBERS - 1 else 1)

    @contextmanager
    def step(self, index: int, world_size: int, replaying: bool = False) -> Iterator[None]:
        began = time.monotonic()
        if not replaying:
            os.write(self._log, Begun(began, index, world_size, self._task, os.getpid()).line())
        yield
        time.sleep(max(0.0, began + self._seconds - time.monotonic()))
