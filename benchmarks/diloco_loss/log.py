"""What the workers of one job note, and which of their batches entered the model."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from benchmarks.processes import require

Kind = Literal["batch", "loss", "kill"]


class Entry(NamedTuple):
    kind: Kind
    task: int
    pid: int
    step: int
    value: float
    """A batch's number, or the held-out loss before that step."""


class Log:
    """Each entry is one unbuffered append, so workers can share the file and SIGKILL loses none."""

    def __init__(self, path: Path, task: int) -> None:
        self._file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        self._task = task

    def note(self, kind: Kind, step: int, value: float = 0) -> None:
        entry = Entry(kind, self._task, os.getpid(), step, value)
        os.write(self._file, f"{json.dumps(entry)}\n".encode())


def read(path: Path) -> list[Entry]:
    return [Entry(*json.loads(line)) for line in path.read_text().splitlines()]


def only(kind: Kind, log: Sequence[Entry]) -> list[Entry]:
    return [each for each in log if each.kind == kind]


def trained(log: Sequence[Entry], window: int) -> list[Entry]:
    """All batches but those of the window in which their process died, which were never sent."""
    lost = {(each.pid, each.step // window) for each in only("kill", log)}
    kept = [each for each in only("batch", log) if (each.pid, each.step // window) not in lost]
    require(len({each.value for each in kept}) == len(kept), "a batch was trained on twice")
    return kept


def came_back(log: Sequence[Entry], steps: int) -> list[int]:
    """The tasks that were killed, and whose last step another process ran."""
    finishers = {each.task: each.pid for each in only("batch", log) if each.step == steps - 1}
    return [
        each.task for each in only("kill", log) if finishers.get(each.task, each.pid) != each.pid
    ]
