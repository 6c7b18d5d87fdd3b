"""What durability costs a barrier: SQLite against the memory store."""

import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.results import Check, Repeat, Row, ratio
from benchmarks.rounds import Arrangement, time_rounds, turn_of
from benchmarks.settings import Settings
from benchmarks.systems import ASYNC
from benchmarks.table import show
from benchmarks.turns import Turn, take_turns


def measure(settings: Settings) -> Iterator[Row]:
    if not settings.wants(ASYNC.name):
        return
    for tasks in settings.sizes(full=(64,), quick=(64,)):
        plan = Arrangement(ASYNC, tasks)
        in_memory = turn_of(plan, "barrier round, memory", settings.seconds)
        memory, sqlite = in_memory.rows[0], plan.row("barrier round, SQLite")
        turns = [
            in_memory,
            Turn([sqlite], partial(_on_sqlite, plan, settings)),
        ]
        take_turns(turns, settings, repeats=4)
        sqlite.checks.append(
            Check(ratio(sqlite.median, memory.median), "ratio", "memory", "≤", 1.15)
        )
        fsync = show(_fsync_seconds(settings.directory), "seconds")
        sqlite.notes.append(f"Appending 4 KiB to a file on that disk, with fsync, takes {fsync}.")
        yield from (memory, sqlite)


def _on_sqlite(plan: Arrangement, settings: Settings) -> list[Repeat]:
    # Not in the system's temporary directory, which is often in memory.
    with tempfile.TemporaryDirectory(dir=settings.directory) as scratch:
        return [time_rounds(replace(plan, store=f"sqlite:{scratch}/jobs.db"), settings.seconds)]


def _fsync_seconds(directory: Path) -> float:
    times = []
    with tempfile.TemporaryFile(dir=directory, buffering=0) as file:
        for _ in range(50):
            began = time.perf_counter()
            file.write(bytes(4096))
            os.fsync(file.fileno())
            times.append(time.perf_counter() - began)
    return statistics.median(times)
