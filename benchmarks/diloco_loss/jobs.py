"""Runs a job on real processes, and checks that it was the job that was meant."""

import re
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from benchmarks.diloco_loss.log import came_back, only, read, trained
from benchmarks.diloco_loss.plan import SYNC_EVERY, Job
from benchmarks.processes import Processes, require

_PATIENCE = 3600


class Result(NamedTuple):
    steps: int
    batches: int
    """Those that entered the model."""
    lost_batches: int
    missed_steps: list[int]
    """Of each task. They include its lost batches."""
    curve: list[tuple[int, float]]
    """The tokens trained on so far, and the held-out loss."""

    @property
    def tokens(self) -> int:
        return self.curve[-1][0]

    @property
    def loss(self) -> float:
        return self.curve[-1][1]


def run(job: Job, steps: int, seed: int, directory: Path) -> Result:
    (path := directory / "log.jsonl").write_text("")
    worker = ("-m", "benchmarks.diloco_loss.trainer", job.label, steps, seed, path)
    with Processes(_PATIENCE) as processes:
        if job.method == "alone":
            child = processes.python(*worker)
        else:
            child = processes.launch(job.workers, "--strict", "--max-restarts=1", worker=worker)
        child.finish()
        killed = re.findall(r"\[launcher\] task (\d+) .*killed by SIGKILL", child.log())
    victims = [*range(job.workers)] if job.kills else []
    require([*map(int, killed)] == victims, f"the launcher saw kills of {killed}, not of {victims}")

    log = read(path)
    returned = came_back(log, steps)
    require(returned == victims, f"of tasks {victims}, only {returned} came back")
    kept = trained(log, SYNC_EVERY)
    missed = [steps - sum(each.task == task for each in kept) for task in range(job.workers)]
    require(job.kills or not any(missed), f"with no kill, the tasks missed {missed} steps")
    model = import_module("examples.diloco.model")
    curve = [
        (sum(batch.step < each.step for batch in kept) * model.ROWS * model.LENGTH, each.value)
        for each in only("loss", log)
    ]
    return Result(steps, len(kept), len(only("batch", log)) - len(kept), missed, curve)
