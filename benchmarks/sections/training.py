"""What `train` costs. Each figure is timed in turns with its yardstick, in the same processes."""

import json
import tempfile
from collections.abc import Iterator, Sequence
from importlib import import_module
from pathlib import Path

from benchmarks.processes import ANY_PORT, Processes
from benchmarks.results import Check, Repeat, Row, failing_into, ratio
from benchmarks.settings import Settings, progress

_OURS = "coordsvc, train"
_STEP_NOTE = (
    "A step sleeps for 100 ms, which stands for an accelerator, and updates 26,000 parameters. The "
    "plain loop does the same with no sum."
)


def step_cost(settings: Settings) -> Iterator[Row]:
    systems = {"train": _OURS, "train_sync": f"{_OURS}_sync", "a plain loop": "a plain loop"}
    for workers in settings.sizes(full=(2, 4), quick=(2,)):
        *ours, plain = rows = _rows("a step of 100 ms", systems, workers)
        _measure(settings, "overhead", rows, systems)
        for row in ours:
            slowdown = ratio(row.median, plain.median)
            limit = {2: 0.03, 4: 0.08}.get(workers)
            row.checks.append(Check(slowdown and slowdown - 1, "share", "added", "≤", limit))
            row.notes.append(_STEP_NOTE)
        yield from rows


def large_sums(settings: Settings) -> Iterator[Row]:
    systems = {"ours": _OURS, "Gloo": "Gloo's all_reduce, never encrypted"}
    for workers in settings.sizes(full=(2, 4), quick=(2,)):
        for encrypted, least in ((False, 1.0), (True, 0.6)):
            ours, gloo = rows = _rows("a sum of 64 MiB" + ", TLS" * encrypted, systems, workers)
            _measure(settings, "sum", rows, systems, encrypted=encrypted)
            speed = ratio(gloo.median, ours.median)
            ours.checks.append(Check(speed, "ratio", "Gloo's speed", "≥", least))
            yield from rows


def many_leaves(settings: Settings) -> Iterator[Row]:
    if settings.quick:
        return  # XLA takes minutes to compile the yardstick.
    systems = {"ours": _OURS, "a jitted update": "a jitted update of that tree"}
    first = _rows("the first sum of 10,000 leaves", systems, 2)
    later = _rows("a later sum of 10,000 leaves", systems, 2)
    with failing_into(*first, *later):
        times = _run("leaves", 2)
        for name, *rows in zip(systems, first, later, strict=True):
            for row, samples in zip(rows, (times[name][:1], times[name][1:]), strict=True):
                row.repeats.append(Repeat(samples))
    for ours, own in (first, later):
        ours.checks.append(Check(ratio(ours.median, own.median), "ratio", "the update", "≤", 2))
        yield from (ours, own)


def copies(settings: Settings) -> Iterator[Row]:
    systems = {"ours": _OURS} | {x: x for x in ("TCP into new memory", "TCP into a used buffer")}
    ours, _, used = rows = _rows("a joiner's copy of 256 MiB", systems, 2)
    times = _measure(settings, "copy", rows, systems)
    ours.checks += [
        Check(ratio(used.median, ours.median), "ratio", "the used buffer's speed", "≥", 0.7),
        Check(times.get("growth", [None])[0], "ratio", "the state, in the joiner's peak memory"),
    ]
    yield from rows


def aborts(settings: Settings) -> Iterator[Row]:
    systems = {"abort": _OURS}
    [row] = _rows("from a departure to the end of a sum that waits", systems, 2)
    _measure(settings, "abort", [row], systems)
    row.checks.append(Check(row.p99, "seconds", "at worst", "≤", 0.1))
    yield row


def _rows(what: str, systems: dict[str, str], workers: int) -> list[Row]:
    return [Row(what, each, workers, "a process a task") for each in systems.values()]


def _measure(
    settings: Settings,
    figure: str,
    rows: Sequence[Row],
    systems: dict[str, str],
    *,
    encrypted: bool = False,
) -> dict[str, list[float]]:
    """Fills the rows. Returns all that the last repeat gave."""
    times: dict[str, list[float]] = {}
    with failing_into(*rows):
        for _ in range(settings.repeats(1)):
            times = _run(figure, rows[0].tasks or 1, encrypted=encrypted)
            for row, name in zip(rows, systems, strict=True):
                row.repeats.append(Repeat(times[name]))
    return times


def _run(figure: str, workers: int, *, encrypted: bool = False) -> dict[str, list[float]]:
    progress(f"training: {figure}, {workers} workers" + ", TLS" * encrypted)
    with tempfile.TemporaryDirectory() as scratch, Processes(900) as processes:
        program = ("-m", "benchmarks.programs.training", figure, scratch)
        tls = _certify(Path(scratch)) if encrypted else ()
        flags = ("--max-restarts=0", "--heartbeat-timeout=600", *tls)
        launcher = processes.launch(workers, *flags, worker=program)
        times: dict[str, list[float]] = json.loads(launcher.expect("times"))
        launcher.finish()
    return times


def _certify(directory: Path) -> tuple[object, ...]:
    """The flags that turn TLS on."""
    authority = import_module("trustme").CA()
    issued = authority.issue_cert(ANY_PORT.partition(":")[0])
    authority.cert_pem.write_to_path(ca := directory / "ca.pem")
    issued.private_key_and_cert_chain_pem.write_to_path(own := directory / "own.pem")
    return ("--tls-cert", own, "--tls-key", own, "--tls-ca", ca)
