"""`train_diloco` on a slow link, beside plain TCP, synchronous steps and torchft's DiLoCo."""

import json
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median

from benchmarks.processes import require
from benchmarks.programs.diloco.plan import MEMBERS, Plan
from benchmarks.results import Check, Repeat, Row, failing_into, ratio
from benchmarks.sections.diloco import figures
from benchmarks.sections.diloco.jobs import LAST, Job, new_job
from benchmarks.settings import Settings, progress
from benchmarks.slow_link import BYTES_A_SECOND, ROUND_TRIP
from benchmarks.steps import STEP_SECONDS
from benchmarks.systems import BLOCKING, TORCHFT

_FULL, _QUICK = Plan(leaves=12, window=50, delay=25), Plan(leaves=2, window=10, delay=6)
_SLOWNESS = 3
_PROBE_SECONDS = 2
_EVERYONE, _OTHERS = range(MEMBERS), range(LAST)
_COMPUTING, _OURS, _THEIRS = "time computing, on a slow link", "train_diloco", "torchft's DiLoCo"
_IN_USE = "of the link in use"
_KILL_NOTE = (
    "The last member gets SIGKILL during an average, and starts again at once. The share is the "
    "survivors', from the start of that window until the joiner has been through two averages, "
    "and repeated steps count in it. The time lost is how much longer those windows took than "
    "as many undisturbed ones. A joiner also copies moments as large as AdamW's."
)
_THEIR_NOTE = (
    "At its defaults, but with one bucket a fragment, no initial copy, and 20 s in place of 60 for "
    "Gloo's timeout, which a survivor of a kill sometimes waits out."
)
_SLOW_NOTE = f"The last member's steps take {_SLOWNESS} times as long. The share is the others'."


@dataclass
class _Trial:
    """One job. What it has not measured is None."""

    system: str
    layout: str
    plan: Plan
    windows: int
    warm_up: int = 2
    """Windows that do not count, in which it connects, compiles and learns its pace."""
    notes: list[str] = field(default_factory=list)
    share: float | None = None
    sent: float | None = None


def measure(settings: Settings) -> Iterator[Row]:
    plan = _QUICK if settings.quick else _FULL
    yield _plain_tcp(plan)
    theirs = _Trial(
        _THEIRS, "float32", plan._replace(moments=2), settings.repeats(4), notes=[_THEIR_NOTE]
    )
    if settings.wants(TORCHFT.name):
        yield from _run(theirs, kills=not settings.quick)
    if settings.wants(BLOCKING.name):
        yield _synchronous(plan, settings.repeats(3))
        yield from _ours(plan, settings, theirs)


def _ours(plan: Plan, settings: Settings, theirs: _Trial) -> Iterator[Row]:
    float32 = _Trial(_OURS, "float32", theirs.plan, settings.repeats(4))
    calm, killed = _run(float32, kills=True)
    _set_target(calm, "overall", 0.95)
    _set_target(calm, _IN_USE, 0.8)
    calm.checks.append(Check(ratio(float32.share, theirs.share), "ratio", "torchft's", "≥", 1))
    yield from (calm, killed)

    int8 = _Trial(_OURS, "int8", plan._replace(compress="int8"), settings.repeats(2), warm_up=1)
    (row,) = _run(int8)
    row.checks.append(Check(ratio(int8.sent, float32.sent), "ratio", "float32's bytes", "≤", 0.27))
    yield row

    slow = plan._replace(slowness=_SLOWNESS)
    adaptive, layout = slow._replace(pace="adaptive"), "a slow member, adaptive pace"
    (row,) = _run(_Trial(_OURS, layout, adaptive, settings.repeats(4), notes=[_SLOW_NOTE]))
    _set_target(row, "overall", 0.9)
    yield row

    if not settings.quick:
        layout = "a slow member, equal pace"
        yield from _run(_Trial(_OURS, layout, slow, 1, warm_up=1, notes=[_SLOW_NOTE]))
        # Its average is twice as long, so TCP's pauses and its start weigh less.
        whole, layout = plan._replace(fragments=1, delay=0), "one fragment, no delay"
        (row,) = _run(_Trial(_OURS, layout, whole, settings.repeats(2), warm_up=1))
        _set_target(row, _IN_USE, 0.8)
        yield row


def _plain_tcp(plan: Plan) -> Row:
    layout = "a steady stream to the next member"
    row = Row("use of the slow link", "plain TCP", MEMBERS, layout, "share", notes=[_link_note()])
    progress(f"{row.what}: {row.system}")
    with failing_into(row), new_job(plan) as job:
        probes = job.start_probes()
        trips = [trip for each in probes for trip in json.loads(each.expect("trips"))]
        for each in probes[:MEMBERS]:
            each.tell("")
        job.network.processes.sleep(2 * _PROBE_SECONDS)  # The first half is for TCP's slow start.
        end = time.monotonic()
        arrived = figures.bulk(job.network.deliveries(), end - _PROBE_SECONDS, end)
        row.repeats = [Repeat([figures.link_use(figures.payload(arrived), _PROBE_SECONDS)])]
        row.checks = [Check(median(trips), "seconds", "a round trip")]
    return row


def _synchronous(plan: Plan, steps: int) -> Row:
    row = _row(_Trial("train", "a sum every step", plan, steps))
    row.notes = [_link_note(), _model_note(plan)]
    with failing_into(row), new_job(plan, 5 * steps) as job:
        job.start_ours("train")
        log, deliveries = job.reach(1 + steps), job.network.deliveries()
        figures.require_no_fault(log)
        edges = [figures.first_begun(log, 1 + each) for each in range(steps + 1)]
        row.repeats = [Repeat([figures.computing(log, _EVERYONE, *x)]) for x in pairwise(edges)]
        sums = [[float(x.expect("summed")) for _ in range(1 + steps)] for x in job.members]
        summing, seconds = fmean(sum(each[1:]) for each in sums), edges[-1] - edges[0]
        payload = figures.payload(figures.bulk(deliveries, edges[0], edges[-1]))
        row.checks = [
            Check(summing / seconds, "share", "in the sum", "≥", 0.8),
            Check(figures.link_use(payload, summing), "share", _IN_USE),
            Check(seconds / steps, "seconds", "a step"),
        ]
    return row


def _run(trial: _Trial, kills: bool = False) -> list[Row]:
    rows = [calm := _row(trial)]
    if kills:
        layout, notes = "a kill and a rejoin", [*calm.notes, _KILL_NOTE]
        rows.append(Row(_COMPUTING, trial.system, MEMBERS, layout, "share", notes=notes))
    with failing_into(*rows), new_job(trial.plan, 20 * trial.windows) as job:
        if trial.system == _THEIRS:
            job.start_torchft()
        else:
            job.start_ours()
        usual_window = _watch(job, trial, calm)
        if kills:
            with failing_into(rows[1]):
                _kill(job, trial.warm_up + trial.windows, usual_window, rows[1])
    return rows


def _watch(job: Job, trial: _Trial, row: Row) -> float:
    """Gives the length of a window."""
    plan, last = trial.plan, trial.warm_up + trial.windows
    log, deliveries = job.reach(last * plan.window), job.network.deliveries()
    figures.require_no_fault(log)
    edges = [figures.first_begun(log, k * plan.window) for k in range(last + 1)]
    start, end, windows = edges[trial.warm_up], edges[-1], [*pairwise(edges[trial.warm_up :])]
    usual = (end - start) / trial.windows
    tasks = _EVERYONE if plan.slowness == 1 else _OTHERS
    row.repeats = [Repeat([figures.computing(log, tasks, *each)]) for each in windows]
    trial.share = figures.computing(log, tasks, start, end)
    row.checks = [
        Check(trial.share, "share", "overall"),
        Check(start - edges[0] - trial.warm_up * usual, "seconds", "lost at the start"),
    ]
    if plan.slowness > 1:
        # It would be easy to spare the others by leaving the slow member idle.
        busy = figures.computing(log, [LAST], start, end, plan.slowness)
        row.checks.append(Check(busy, "share", "for the slow member"))
    else:
        # Under torchft one member may go on while another's average is still arriving.
        ends = (figures.all_begun(log, k * plan.window) for k in range(trial.warm_up, last + 1))
        averages = [figures.traffic(plan, log, deliveries, *each) for each in pairwise(ends)]
        trial.sent, seconds, payload = map(fmean, zip(*averages, strict=True))
        row.checks += [
            Check(figures.link_use(payload, seconds), "share", _IN_USE),
            Check(seconds, "seconds", "an average"),
            Check(trial.sent, "bytes", "sent a window"),
        ]
    return usual


def _kill(job: Job, first: int, usual_window: float, row: Row) -> None:
    """In the window of that number."""
    window, delay = job.plan.window, job.plan.delay
    averaging = (first + 1) * window - delay + delay // 5
    job.wait_for(lambda x: x.step >= averaging)
    struck, successor = time.monotonic(), job.restart_last()
    # torchft's joiner first trains from step 0, which counts for nothing.
    back = job.wait_for(lambda x: x.pid == successor and x.step >= first * window)
    last = back.step // window + 2
    log = job.reach(last * window)
    require(log[-1].world_size == MEMBERS, "the joiner did not stay")
    start, end = (figures.first_begun(log, k * window) for k in (first, last))
    row.repeats = [Repeat([figures.computing(log, _OTHERS, start, end)])]
    most = 0 if row.system == _OURS else None
    row.checks = [
        Check(figures.repeated(log, _OTHERS), "count", "inner steps repeated", "≤", most),
        Check(end - start - (last - first) * usual_window, "seconds", "lost"),
        Check(end - start, "seconds", "watched"),
        Check(back.time - struck, "seconds", "to rejoin"),
    ]


def _set_target(row: Row, of: str, least: float) -> None:
    """A row that failed still shows its target, and so misses it."""
    if not (check := next((each for each in row.checks if each.of == of), None)):
        row.checks.append(check := Check(None, "share", of))
    check.relation, check.limit = "≥", least


def _row(trial: _Trial) -> Row:
    progress(f"{_COMPUTING}: {trial.system}, {trial.layout}")
    notes = [_link_note(), _model_note(trial.plan), _window_note(trial.plan), *trial.notes]
    return Row(_COMPUTING, trial.system, MEMBERS, trial.layout, "share", notes=notes)


def _link_note() -> str:
    congestion = Path("/proc/sys/net/ipv4/tcp_congestion_control").read_text().strip()
    return (
        "Each member, and the coordinator, has a network namespace with "
        f"{BYTES_A_SECOND * 8 / 1e6:g} Mbit/s each way, and {ROUND_TRIP * 1000:g} ms to any other "
        f"and back. TCP uses {congestion}. The link's use is of TCP's payload, so 96.5% at most, "
        "from when the last member is ready to send until all has arrived. The bytes sent are one "
        "member's, with headers."
    )


def _model_note(plan: Plan) -> str:
    quick = " The targets are for the full size." if plan.leaves < _FULL.leaves else ""
    return (
        f"The model has {plan.megabytes:g} MB of float32. A step changes all of it, and sleeps for "
        f"the rest of {STEP_SECONDS * 1000:g} ms, which stands for an accelerator. Only that time "
        f"counts as computing.{quick}"
    )


def _window_note(plan: Plan) -> str:
    return (
        f"sync_every={plan.window * plan.fragments}, fragments={plan.fragments} and "
        f"delay={plan.delay}. A sample is a window. The first one or two count only in the time "
        "lost at the start."
    )
