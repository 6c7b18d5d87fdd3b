"""The most connections that arrive at once, and the most tasks over shared streams."""

import os
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.processes import Processes, require
from benchmarks.results import Check, Repeat, Row, ratio
from benchmarks.rounds import Arrangement, Job
from benchmarks.settings import Settings
from benchmarks.systems import ASYNC, DRIVER, Workload
from benchmarks.turns import Turn, take_turns

_CONNECTIONS = 8192
_TASKS_A_STREAM = 32
_CLIENT_PROCESSES = 8
# With more, the clients' polling threads leave the coordinator's one thread almost no time.
_CLIENTS_A_CORE = 1024
# Each thread takes one. This leaves over half of them to the rest of the machine.
_PROCESS_IDS_A_CLIENT = 8
_WORKLOADS = {
    Workload.BARRIER: ("one barrier", 2.5),
    Workload.END: ("rnd.end()", 2.5),
    Workload.LOOP: ("end_loop + begin_loop", None),
}
"""The name of each, and the seconds that it may take."""
_ALL_JOIN = (
    "From the first connection until all have passed begin_loop. Then they pass a barrier. An "
    "attempt has failed if its connection was refused or dropped, or if the client gave up on it."
)


def measure(settings: Settings) -> Iterator[Row]:
    for tasks in settings.sizes(full=(_CONNECTIONS, 100_000), quick=(512, 10_000)):
        if tasks > _CONNECTIONS:
            yield from _shared_streams(tasks, settings) if settings.wants(DRIVER.name) else ()
            continue
        if settings.wants(DRIVER.name):
            yield _crowd(Arrangement(DRIVER, tasks), settings)
        if settings.wants(ASYNC.name):
            yield _crowd_of_clients(tasks, settings)


def _crowd_of_clients(wanted: int, settings: Settings) -> Row:
    """As many as the machine can hold. A size that was asked for may overload its cores."""
    ids = int(Path("/proc/sys/kernel/pid_max").read_text())
    tasks = min(wanted, ids // _PROCESS_IDS_A_CLIENT)
    if not settings.chosen_sizes:
        tasks = min(tasks, _CLIENTS_A_CORE * len(os.sched_getaffinity(0)))
    row = _crowd(Arrangement(ASYNC, tasks, most_processes=_CLIENT_PROCESSES), settings)
    if tasks < wanted:
        row.notes.append(
            f"This machine cannot hold {wanted:,} real clients: their threads would starve the "
            "coordinator of cores, or the system of process ids."
        )
    return row


def _crowd(plan: Arrangement, settings: Settings) -> Row:
    row, retries = plan.row("arriving at once"), []

    def arrive() -> list[Repeat]:
        with Processes(90) as processes:
            job = Job(processes, plan)
            began = time.monotonic()
            job.join()
            took = time.monotonic() - began
            after = job.run(1)
            job.require_connections()
            retries.append(job.attempts() - plan.tasks)
            require(retries[-1] >= 0, "the attempts to connect were not counted")
            return [Repeat([took], memory=after.memory, memory_growth=after.memory_growth)]

    take_turns([Turn([row], arrive)], settings, repeats=1)
    row.notes = [_ALL_JOIN]
    row.checks.append(Check(max(retries, default=None), "count", "failed attempts", "≤", 0))
    return row


def _shared_streams(tasks: int, settings: Settings) -> list[Row]:
    plan = Arrangement(DRIVER, tasks, tasks_a_stream=_TASKS_A_STREAM)
    rows = [plan.row(f"scale, {name}") for name, _ in _WORKLOADS.values()]
    take_turns([Turn(rows, partial(_run, plan))], settings, repeats=1)
    for row, (_, limit) in zip(rows, _WORKLOADS.values(), strict=True):
        row.checks = [
            Check(row.median, "seconds", "a round", "<", limit),
            Check(ratio(row.cost("memory_growth"), tasks), "bytes", "a task", "<", 5000),
        ]
    return rows


def _run(plan: Arrangement) -> list[Repeat]:
    with Processes(150) as processes:
        job = Job(processes, plan)
        job.join()
        repeats = [job.run(5, workload) for workload in _WORKLOADS]
        job.require_connections()
        return repeats
