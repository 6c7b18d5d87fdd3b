"""The step rate while workers are killed: with `train`, and when all restart from a checkpoint."""

import os
import signal
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count, pairwise
from pathlib import Path

from benchmarks.processes import Child, Processes, is_running, require
from benchmarks.results import Check, Repeat, Row, failing_into, ratio
from benchmarks.settings import Settings, progress
from benchmarks.steps import LOG, STATE_BYTES, STEP_SECONDS, Progress, progress_between, read_log
from benchmarks.systems import ASYNC

WHAT = "goodput"
_WORKERS = 4
_KILL_EVERY = 15
_WARM_UP_STEPS = 15
# train's default; and about the best for a job that loses all since the last one at each kill.
_ELASTIC_CHECKPOINTS, _RESTART_CHECKPOINTS = 100, 10
_NOTE = (
    f"A step is a sleep of {STEP_SECONDS * 1000:g} ms, which stands for an accelerator, and the "
    f"mean of a gradient of {STATE_BYTES / 1e6:g} MB. A sample is the {_KILL_EVERY} s after one "
    "SIGKILL, and the shares are over all of them. Worker-steps count a step once for each of its "
    "members, and so show the killed worker's absence, during which steps are a little quicker. "
    "Lost steps are those run again, after the worst kill."
)
_RESTART_NOTE = (
    f"Saves run in the background every {_RESTART_CHECKPOINTS} steps. All workers start again at "
    "the moment of the kill, with no time to detect or schedule, but share this machine's cores "
    "while they import JAX and restore."
)


def measure(settings: Settings) -> Iterator[Row]:
    if not settings.wants(ASYNC.name):
        return
    kills = settings.repeats(4)
    kill_label = f"a kill every {_KILL_EVERY} s"
    calm, elastic, restart = (
        Row(WHAT, system, _WORKERS, layout, "steps/s", notes=[_NOTE])
        for system, layout in [
            ("coordsvc, train", "no faults"),
            ("coordsvc, train", kill_label),
            ("all restart from a checkpoint", kill_label),
        ]
    )
    restart.notes.append(_RESTART_NOTE)
    fault_free: Progress | None = None
    periods: list[Progress] = []
    progress("goodput: train under coordsvc run")
    with failing_into(calm, elastic), _site(settings, kills) as (processes, directory):
        fault_free, *periods = _elastic(processes, directory, settings.quick, kills)
        calm.repeats.append(Repeat([fault_free.steps / fault_free.seconds]))
    _fill(elastic, periods, fault_free, judged=True)
    yield from (calm, elastic)
    progress("goodput: restarts from a checkpoint")
    with failing_into(restart), _site(settings, kills) as (processes, directory):
        _fill(restart, _restarting(processes, directory, kills), fault_free, judged=False)
    yield restart


def _fill(row: Row, periods: list[Progress], calm: Progress | None, judged: bool) -> None:
    row.repeats = [Repeat([each.steps / each.seconds]) for each in periods]
    seconds = sum(each.seconds for each in periods)
    rate = ratio(sum(each.steps for each in periods), seconds)
    work = ratio(sum(each.worker_steps for each in periods), seconds)
    calm_rate = calm.steps / calm.seconds if calm else 0
    lost = max((each.redone for each in periods), default=None)
    row.checks = [
        Check(ratio(rate, calm_rate), "share", "of the steps", "≥", 0.95 if judged else None),
        Check(ratio(work, calm_rate * _WORKERS), "share", "of the worker-steps"),
        Check(lost, "count", "lost a kill", "≤", 1 if judged else None),
    ]


@contextmanager
def _site(settings: Settings, kills: int) -> Iterator[tuple[Processes, Path]]:
    with (
        # A launcher's workers die a moment after it, and may be saving.
        tempfile.TemporaryDirectory(dir=settings.directory, ignore_cleanup_errors=True) as name,
        Processes(90 + kills * _KILL_EVERY) as processes,
    ):
        Path(name, LOG).touch()
        yield processes, Path(name)


def _elastic(processes: Processes, directory: Path, quick: bool, kills: int) -> list[Progress]:
    """The first period has no fault."""
    processes.launch(_WORKERS, worker=_trainer(directory, _ELASTIC_CHECKPOINTS))
    # The first save is the slowest, and would lower the rate that the others are held against.
    warm_up = _WARM_UP_STEPS + (0 if quick else _ELASTIC_CHECKPOINTS)
    began, victims = _await_step(processes, directory, warm_up), count()
    processes.sleep(5 if quick else _KILL_EVERY)

    def kill_one() -> list[int]:
        task = next(victims) % _WORKERS
        pid = next(each.pid for each in reversed(read_log(directory)) if each.task == task)
        os.kill(pid, signal.SIGKILL)
        return [pid]

    return _periods(directory, [began, *_strike(processes, directory, kills, kill_one)])


def _restarting(processes: Processes, directory: Path, kills: int) -> list[Progress]:
    address, jobs = processes.serve().address(), count()
    workers: list[Child] = []

    def start_afresh() -> list[int]:
        killed = [each.pid for each in workers]
        for each in workers:
            each.signal(signal.SIGKILL)
        job = {"COORDSVC_ADDRESS": address, "COORDSVC_JOB": f"job-{next(jobs)}"}
        job["COORDSVC_NUM_TASKS"] = str(_WORKERS)
        trainer = _trainer(directory, _RESTART_CHECKPOINTS)
        workers[:] = [
            processes.python(*trainer, COORDSVC_TASK_ID=str(x), **job) for x in range(_WORKERS)
        ]
        return killed

    start_afresh()
    _await_step(processes, directory, _WARM_UP_STEPS)
    moments = _strike(processes, directory, kills, start_afresh)
    later = [each.step for each in read_log(directory) if each.time > moments[0]]
    require(0 not in later, "the workers did not restore a checkpoint")
    return _periods(directory, moments)


def _trainer(directory: Path, every: int) -> tuple[object, ...]:
    return ("-m", "benchmarks.programs.trainer", directory, every)


def _await_step(processes: Processes, directory: Path, step: int) -> float:
    while not any(each.step >= step for each in read_log(directory)):
        processes.sleep(0.25)
    return time.monotonic()


def _strike(
    processes: Processes, directory: Path, kills: int, kill: Callable[[], list[int]]
) -> list[float]:
    """The moment of each kill, and the end."""
    moments = []
    for _ in range(kills):
        moments.append(time.monotonic())
        killed = kill()
        processes.sleep(moments[-1] + _KILL_EVERY - time.monotonic())
        require(killed and not any(map(is_running, killed)), "the kill did not fire")
        latest = {each.task: each.pid for each in read_log(directory)}
        require(all(map(is_running, latest.values())), "a worker did not come back in time")
    return [*moments, time.monotonic()]


def _periods(directory: Path, moments: list[float]) -> list[Progress]:
    log = read_log(directory)
    return [progress_between(log, start, end) for start, end in pairwise(moments)]
