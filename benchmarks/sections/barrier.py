"""One barrier passed by all tasks, with a connection each."""

from collections.abc import Iterator
from functools import partial

from benchmarks.results import Check, Row, ratio
from benchmarks.rounds import Arrangement, time_rounds
from benchmarks.settings import Settings
from benchmarks.systems import ASYNC, BLOCKING, JAX, LIGHTHOUSE, SYSTEMS, System
from benchmarks.turns import Turn, take_turns

WHAT = "barrier round"
_BEATS_LIGHTHOUSE_FROM = 64


def measure(settings: Settings) -> Iterator[Row]:
    for tasks in settings.sizes(full=(4, 64, 512, 2048), quick=(4, 64)):
        plans = [Arrangement(SYSTEMS[name], tasks) for name in SYSTEMS if settings.wants(name)]
        rows = {plan.system: plan.row(WHAT) for plan in plans}
        turns = [Turn(rows[x.system], partial(time_rounds, x, settings.seconds)) for x in plans]
        take_turns(turns, settings, repeats=3)
        judge(rows, tasks)
        yield from rows.values()


def judge(rows: dict[System, Row], tasks: int) -> None:
    medians = {system: row.median for system, row in rows.items()}
    for system, row in rows.items():
        to_jax = ratio(row.median, medians.get(JAX))
        if system in (ASYNC, BLOCKING):
            row.checks.append(Check(to_jax, "ratio", "JAX", "≤", 1.5))
            to_lighthouse = ratio(row.median, medians.get(LIGHTHOUSE))
            limit = 1 if tasks >= _BEATS_LIGHTHOUSE_FROM else None
            row.checks.append(Check(to_lighthouse, "ratio", "Lighthouse", "<", limit))
        elif system is not JAX:
            row.checks.append(Check(to_jax, "ratio", "JAX"))
