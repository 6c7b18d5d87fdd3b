"""Starts each kind of job that is compared, and kills its workers."""

import json
import os
import signal
from collections.abc import Callable
from itertools import count
from pathlib import Path

from benchmarks.processes import Child, Processes
from benchmarks.steps import SHARDS, read_log

Kill = Callable[[int], list[int]]
"""Kills that task, sees to its restart, and gives the ids of the processes that have died."""
Start = Callable[[Processes, Path, int], Kill]
"""It is given the job's directory, and the number of workers."""

# About the best for a job that loses all since the last one at each kill.
SAVE_EVERY = 10
TUNED_HEARTBEAT = 0.5
_TRAINER = ("-m", "benchmarks.programs.goodput.trainer")


def elastic(processes: Processes, directory: Path, workers: int, *, join: str) -> Kill:
    processes.launch(workers, worker=(*_TRAINER, directory, join))

    def kill(task: int) -> list[int]:
        pid = next(each.pid for each in reversed(read_log(directory)) if each.task == task)
        os.kill(pid, signal.SIGKILL)
        return [pid]

    return kill


def restarting(processes: Processes, directory: Path, workers: int) -> Kill:
    address, jobs = processes.serve().address(), count()
    children: list[Child] = []

    def start_afresh(_task: int) -> list[int]:
        killed = [each.pid for each in children]
        for each in children:
            each.signal(signal.SIGKILL)
        job = {"COORDSVC_ADDRESS": address, "COORDSVC_JOB": f"job-{next(jobs)}"}
        job["COORDSVC_NUM_TASKS"] = str(workers)
        trainer = (*_TRAINER, directory, "blocking", SAVE_EVERY)
        children[:] = [
            processes.python(*trainer, COORDSVC_TASK_ID=str(x), **job) for x in range(workers)
        ]
        return killed

    start_afresh(0)
    return start_afresh


def torchft(processes: Processes, directory: Path, workers: int, *, tuned: bool) -> Kill:
    arguments = json.dumps([SHARDS + 1, TUNED_HEARTBEAT if tuned else None])
    lighthouse = processes.program("peer", "lighthouse", "serve_survivors", arguments).address()

    def start(task: int) -> Child:
        flags = ["tuned"] * tuned
        return processes.program("goodput.torchft_trainer", directory, lighthouse, task, *flags)

    children = [*map(start, range(workers))]

    def kill(task: int) -> list[int]:
        victim = children[task]
        victim.signal(signal.SIGKILL)
        children[task] = start(task)
        return [victim.pid]

    return kill
