"""All that one step of training asks of its coordinator, with a connection for each task."""

from collections.abc import Iterator

from benchmarks.results import Check, Row, ratio
from benchmarks.rounds import Arrangement, turn_of
from benchmarks.settings import Settings
from benchmarks.systems import ASYNC, BLOCKING, JAX, TORCHFT, System, Workload
from benchmarks.turns import take_turns

WHAT = "a step's round"
_NOTE = (
    "For coordsvc it is rnd.end() and the loop's next round, for JAX two barriers, and for torchft "
    "a quorum and a commit, through a manager for each task. That commit involves no other task. "
    "CPU is for half a round, and torchft's managers count as clients."
)


def measure(settings: Settings) -> Iterator[Row]:
    for tasks in settings.sizes(full=(4, 64, 512), quick=(4, 64)):
        plans = (
            Arrangement(system, tasks, workload=Workload.END)
            for system in (ASYNC, BLOCKING, JAX, TORCHFT)
            if settings.wants(system.name)
        )
        turns = {plan.system: turn_of(plan, WHAT, settings.seconds) for plan in plans}
        take_turns(list(turns.values()), settings, repeats=3)
        rows = {system: turn.rows[0] for system, turn in turns.items()}
        judge(rows)
        yield from rows.values()


def judge(rows: dict[System, Row]) -> None:
    medians = {system: row.median for system, row in rows.items()}
    for system, row in rows.items():
        row.notes.append(_NOTE)
        to_jax = ratio(row.median, medians.get(JAX))
        if system.is_ours:
            row.checks.append(Check(to_jax, "ratio", "JAX", "≤", 1.25))
            row.checks.append(Check(ratio(row.median, medians.get(TORCHFT)), "ratio", "torchft"))
        elif system is not JAX:
            row.checks.append(Check(to_jax, "ratio", "JAX"))
