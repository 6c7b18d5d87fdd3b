"""The coordinator's CPU time for an arrival, when tasks share streams."""

from collections.abc import Iterator

from benchmarks.results import Check, Row, ratio
from benchmarks.rounds import Arrangement, turn_of
from benchmarks.settings import Settings
from benchmarks.systems import ASYNC, DRIVER, JAX, TCP_STORE
from benchmarks.turns import take_turns

WHAT = "CPU an arrival"
_TASKS_A_STREAM = 32


def measure(settings: Settings) -> Iterator[Row]:
    for tasks in settings.sizes(full=(512,), quick=(64,)):
        ours = [
            Arrangement(each, tasks, tasks_a_stream=_TASKS_A_STREAM) for each in (ASYNC, DRIVER)
        ]
        plans = [*ours, Arrangement(JAX, tasks), Arrangement(TCP_STORE, tasks)]
        turns = {
            plan.system: turn_of(plan, WHAT, settings.seconds)
            for plan in plans
            if settings.wants(plan.system.name)
        }
        take_turns(list(turns.values()), settings, repeats=3)
        cpu = {system: turn.rows[0].cost("coordinator_cpu") for system, turn in turns.items()}
        for system, turn in turns.items():
            [row] = turn.rows
            row.notes.append(
                "The times are those of a barrier round; the ratios are of coordinator CPU."
            )
            if system.is_ours:
                row.checks = [
                    Check(ratio(cpu[system], cpu.get(JAX)), "ratio", "JAX", "≤", 1 / 3),
                    Check(ratio(cpu[system], cpu.get(TCP_STORE)), "ratio", "TCPStore"),
                ]
            yield row
