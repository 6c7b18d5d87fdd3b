"""What groups cost: two of two processes each, beside two workers with no groups."""

import json
import tempfile
from collections.abc import Iterator

from benchmarks.processes import Processes
from benchmarks.results import Check, Repeat, Row, failing_into, ratio
from benchmarks.settings import Settings, progress

_OURS, _GROUPED = "coordsvc, train", "two groups of two"
_SUM_BYTES = 64 << 20


def measure(settings: Settings) -> Iterator[Row]:
    stall = Row("from a kill in one group until the other steps again", _OURS, 4, _GROUPED)
    with failing_into(stall):
        stall.repeats.append(Repeat(_run("stalls", 2)["stalls"]))
    stall.checks.append(Check(stall.p99, "seconds", "at worst", "≤", 0.05))
    yield stall
    plain = Row("a sum of 64 MiB", _OURS, 2, "no groups")
    rows = {x: Row(plain.what, _OURS, 4, f"{_GROUPED}, {x}") for x in ("sharded", "replicated")}
    sent: dict[str, float] = {}
    with failing_into(plain, *rows.values()):
        for _ in range(settings.repeats(3)):
            plain.repeats.append(Repeat(_run("sums", 1)["sharded seconds"]))
            figures = _run("sums", 2)
            for name, row in rows.items():
                row.repeats.append(Repeat(figures[f"{name} seconds"]))
                sent[name] = max(figures[f"{name} bytes"])
    for name, row in rows.items():
        # In a ring of two, a member sends as much as it sums.
        share = ratio(sent.get(name), _SUM_BYTES / 2)
        row.checks.append(Check(ratio(row.median, plain.median), "ratio", "no groups", "≤", 1.2))
        row.checks.append(Check(share, "ratio", "a process's share, to other groups", "≤", 1.1))
    yield from (*rows.values(), plain)


def _run(figure: str, group_size: int) -> dict[str, list[float]]:
    progress(f"groups: {figure}, in groups of {group_size}")
    with tempfile.TemporaryDirectory() as scratch, Processes(300) as processes:
        program = ("-m", "benchmarks.programs.groups", figure, scratch)
        launcher = processes.launch(2 * group_size, "--group-size", group_size, worker=program)
        figures: dict[str, list[float]] = json.loads(launcher.expect("figures"))
    return figures
