"""The step rate while workers are killed, for each way of getting them back."""

import json
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean, median

from benchmarks.processes import Processes, is_running, require
from benchmarks.results import Check, Repeat, Row, failing_into, ratio
from benchmarks.sections.goodput import jobs
from benchmarks.sections.goodput.periods import Period, periods
from benchmarks.settings import Settings, progress
from benchmarks.steps import LOG, SHARD_SECONDS, SHARDS, read_log
from benchmarks.systems import BLOCKING, TORCHFT

WHAT = "goodput"
_KILL_EVERY = 30
_WARM_UP_STEPS = 12
_NOTE = (
    f"The state has 258 MiB, and a step sums a gradient of 86 MiB over {SHARDS} shards. A shard "
    f"also sleeps for {SHARD_SECONDS * 1000:g} ms, which stands for an accelerator. A sample is "
    f"the {_KILL_EVERY} s after a SIGKILL. The share is of the rate in the same job's undisturbed "
    "steps. Short-handed steps are quicker, as fewer workers share the cores, and count as usual "
    "ones, except in the share with credit. The longest step is any survivor's attempt, from a "
    "kill until the joiner has made a step as a member, against a usual step."
)


@dataclass(frozen=True)
class _Contender:
    label: str
    start: jobs.Start
    spares: int
    system: str = BLOCKING.name
    note: str = ""
    is_judged: bool = False


_BACKGROUND, _BLOCKING = (partial(jobs.elastic, join=x) for x in ("background", "blocking"))
_CONTENDERS = (
    _Contender("coordsvc, background joins", _BACKGROUND, 1, is_judged=True),
    _Contender("coordsvc, background joins", _BACKGROUND, 0),
    _Contender("coordsvc, blocking joins", _BLOCKING, 1),
    _Contender("coordsvc, blocking joins", _BLOCKING, 0),
    _Contender(
        "all restart from a checkpoint",
        jobs.restarting,
        0,
        note=f"Saves run in the background every {jobs.SAVE_EVERY} steps. All workers start again "
        "at the moment of the kill, with no time to detect or schedule.",
    ),
    _Contender(
        "torchft",
        partial(jobs.torchft, tuned=False),
        1,
        TORCHFT.name,
        "At its defaults, but for Gloo's timeout, which is 10 s in place of 60.",
    ),
    _Contender(
        "torchft, tuned",
        partial(jobs.torchft, tuned=True),
        1,
        TORCHFT.name,
        "A joiner compiles before it starts its Manager. The heartbeat timeout is "
        f"{jobs.TUNED_HEARTBEAT} s, and Gloo's 5 s.",
    ),
)


def measure(settings: Settings) -> Iterator[Row]:
    for each in _CONTENDERS[:1] if settings.quick else _CONTENDERS:
        if settings.wants(each.system):
            layout = f"a kill every {_KILL_EVERY} s, {'one' if each.spares else 'no'} spare"
            notes = [*filter(None, (_NOTE, each.note))]
            row = Row(WHAT, each.label, SHARDS + each.spares, layout, "steps/s", notes=notes)
            progress(f"goodput: {each.label}, {layout}")
            with failing_into(row):
                _fill(row, _run(settings, each), each.is_judged)
            yield row


def steady_state(settings: Settings) -> Iterator[Row]:
    rows = {
        join: Row("a step with no fault", f'coordsvc, join="{join}"', SHARDS, "in turns")
        for join in ("background", "blocking")
    }
    cost, turns = None, settings.repeats(12)
    progress("a step with no fault, under each way to join")
    with failing_into(*rows.values()), Processes(90 + 30 * turns) as processes:
        job = {"COORDSVC_ADDRESS": processes.serve().address(), "COORDSVC_NUM_TASKS": str(SHARDS)}
        first, *_ = (
            processes.program("goodput.steady", turns, COORDSVC_TASK_ID=str(task), **job)
            for task in range(SHARDS)
        )
        times = json.loads(first.expect("times"))
        for join, row in rows.items():
            row.repeats = [*map(Repeat, times[join])]
        pairs = zip(times["background"], times["blocking"], strict=True)
        cost = median(fmean(ours) / fmean(other) for ours, other in pairs) - 1
    rows["background"].checks.append(Check(cost, "share", "added", "<", 0.01))
    yield from rows.values()


def _run(settings: Settings, contender: _Contender) -> list[Period]:
    kills, workers = settings.repeats(3), SHARDS + contender.spares
    with (
        # A launcher's workers die a moment after it, and may be saving.
        tempfile.TemporaryDirectory(dir=settings.directory, ignore_cleanup_errors=True) as name,
        Processes(180 + kills * _KILL_EVERY) as processes,
    ):
        ((directory := Path(name)) / LOG).touch()
        kill = contender.start(processes, directory, workers)
        while len({x.task for x in read_log(directory) if x.step >= _WARM_UP_STEPS}) < workers:
            processes.sleep(0.25)
        processes.sleep(3)  # The last of them may only just have joined.
        moments = [time.monotonic()]
        processes.sleep(_KILL_EVERY / 2)
        for number in range(kills):
            moments.append(time.monotonic())
            killed = kill(number % workers)
            processes.sleep(moments[-1] + _KILL_EVERY - time.monotonic())
            require(killed and not any(map(is_running, killed)), "the kill did not fire")
        moments.append(time.monotonic())
        processes.sleep(2)  # torchft's steps are noted at their end.
        log = read_log(directory)
    began = {each.pid: each.step for each in reversed(log) if each.time > moments[1]}
    require(all(began.values()), "a worker began again from the first step")
    return periods(log, moments, workers)


def _fill(row: Row, measured: list[Period], is_judged: bool) -> None:
    row.repeats = [Repeat([each.steps / each.seconds]) for each in measured]
    useful = sum(each.steps * each.usual_step for each in measured)
    seconds = sum(each.seconds for each in measured)
    share = ratio(useful, seconds + sum(each.windfall for each in measured))
    longest = max((x.longest_try / x.usual_step for x in measured if x.longest_try), default=None)
    row.checks = [
        Check(share, "share", "of the steps", "≥", 0.98 if is_judged else None),
        Check(ratio(useful, seconds), "share", "with credit"),
        Check(longest, "ratio", "the longest step", "≤", 2 if is_judged else None),
        Check(fmean(each.usual_step for each in measured), "seconds", "a usual step"),
        Check(median(each.absence for each in measured), "seconds", "to rejoin"),
        Check(max(each.redone for each in measured), "count", "lost a kill"),
    ]
