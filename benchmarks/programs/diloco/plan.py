"""What every system trains, and how its inner steps are timed."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.steps import LOG, STEP_SECONDS, Begun

MEMBERS = 3
LEAVES, LEAF_SHAPE = 12, (500, 1000)
"""24 MB of float32."""
SYNC_EVERY, FRAGMENTS, DELAY = 100, 2, 25
WINDOW = SYNC_EVERY // FRAGMENTS
PORT = 8479


class Accelerator:
    """Stands for one: whatever is done in a step, it sleeps for the rest of the step's time."""

    def __init__(self, directory: str, task: int, slowness: int = 1) -> None:
        self._log = os.open(Path(directory, LOG), os.O_WRONLY | os.O_APPEND)
        self._task, self._seconds = task, slowness * STEP_SECONDS

    @contextmanager
    def step(self, index: int, world_size: int, replaying: bool = False) -> Iterator[None]:
        began = time.monotonic()
        if not replaying:
            os.write(self._log, Begun(began, index, world_size, self._task, os.getpid()).line())
        yield
        time.sleep(max(0.0, began + self._seconds - time.monotonic()))
