"""One barrier passed by all tasks, with a connection each."""

from collections.abc import Iterator

from benchmarks.results import Check, Row, ratio
from benchmarks.rounds import Arrangement, turn_of
from benchmarks.settings import Settings
from benchmarks.systems import JAX, LIGHTHOUSE, WITH_CLIENTS, System
from benchmarks.turns import take_turns

WHAT = "barrier round"
_BEATS_LIGHTHOUSE_FROM = 64


def measure(settings: Settings) -> Iterator[Row]:
    for tasks in settings.sizes(full=(4, 64, 512, 2048), quick=(4, 64)):
        turns = {
            system: turn_of(Arrangement(system, tasks), WHAT, settings.seconds)
            for system in WITH_CLIENTS
            if settings.wants(system.name)
        }
        take_turns(list(turns.values()), settings, repeats=3)
        rows = {system: turn.rows[0] for system, turn in turns.items()}
        judge(rows, tasks)
        yield from rows.values()


def judge(rows: dict[System, Row], tasks: int) -> None:
    medians = {system: row.median for system, row in rows.items()}
    for system, row in rows.items():
        to_jax = ratio(row.median, medians.get(JAX))
        if system.is_ours:
            row.checks.append(Check(to_jax, "ratio", "JAX", "≤", 2))
            to_lighthouse = ratio(row.median, medians.get(LIGHTHOUSE))
            limit = 1 if tasks >= _BEATS_LIGHTHOUSE_FROM else None
            row.checks.append(Check(to_lighthouse, "ratio", "Lighthouse", "<", limit))
        elif system is not JAX:
            row.checks.append(Check(to_jax, "ratio", "JAX"))
