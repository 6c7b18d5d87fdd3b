"""Does a round's cost grow in proportion to the tasks, also when one restarts in every round?"""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise

from benchmarks.processes import Processes
from benchmarks.results import Check, Repeat, Row, ratio
from benchmarks.rounds import Arrangement, Job
from benchmarks.settings import Settings
from benchmarks.systems import DRIVER, Workload
from benchmarks.turns import Turn, take_turns

WHAT = "growth"
WORKLOADS = {Workload.LOOP: "steady", Workload.CHURN: "a restart a round"}
_TASKS_A_STREAM = 250
_MOST_FOR_EACH_TASK = 1.2
# Beyond 127 calls the ids would take a second byte, in the small jobs alone.
_MOST_ROUNDS = 25
_FEWEST_ROUNDS = 4
_NOTE = (
    "A round is an end_loop and a begin_loop. Bytes are TCP's payload in both directions. The "
    "ratios are of a whole round's cost, to that of the next smaller job."
)


def measure(settings: Settings) -> Iterator[Row]:
    if not settings.wants(DRIVER.name):
        return
    turns = []
    for tasks in sorted(settings.sizes(full=(1_000, 10_000, 100_000), quick=(1_000, 10_000))):
        plan = Arrangement(DRIVER, tasks, tasks_a_stream=_TASKS_A_STREAM)
        rows = []
        for name in WORKLOADS.values():
            rows += [plan.row(f"{WHAT}, {name}"), plan.row(f"bytes a round, {name}", "bytes")]
        turns.append(Turn(rows, partial(_run, plan, 20_000 if settings.quick else 60_000)))
    take_turns(turns, settings, repeats=3)
    for series in zip(*(turn.rows for turn in turns), strict=True):
        for smaller, larger in pairwise(series):
            judge(smaller, larger)
        for row in series:
            row.notes.append(_NOTE)
            yield row


def judge(smaller: Row, larger: Row) -> None:
    assert smaller.tasks
    assert larger.tasks
    times = larger.tasks / smaller.tasks
    if larger.unit == "bytes":
        of, growth = "bytes", ratio(larger.median, smaller.median)
    else:
        an_arrival = ratio(larger.cost("coordinator_cpu"), smaller.cost("coordinator_cpu"))
        of, growth = "CPU", an_arrival and an_arrival * times
    larger.checks.append(Check(growth, "ratio", of, "≤", _MOST_FOR_EACH_TASK * times))


def _run(plan: Arrangement, task_rounds: int) -> list[Repeat]:
    rounds = min(max(task_rounds // plan.tasks, _FEWEST_ROUNDS), _MOST_ROUNDS)
    with Processes(max(150, plan.tasks / 1000)) as processes:
        job = Job(processes, plan)
        job.join()
        job.run(1, Workload.LOOP)
        repeats = []
        for workload in WORKLOADS:
            before = job.traffic()
            repeats.append(job.run(rounds, workload))
            repeats.append(Repeat([(job.traffic() - before) / rounds]))
        return repeats
