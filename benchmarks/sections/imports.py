"""How long the client takes to import, in a fresh interpreter."""

from collections.abc import Iterator
from statistics import median

from benchmarks.processes import Processes
from benchmarks.results import Check, Repeat, Row, failing_into
from benchmarks.settings import Settings

_PROGRAM = "import time; t = time.perf_counter(); import {}; print('took', time.perf_counter() - t)"


def measure(settings: Settings) -> Iterator[Row]:
    ours, _ = rows = [
        Row("import", module, None, "a fresh interpreter") for module in ("coordsvc_client", "grpc")
    ]
    ratios: list[float] = []
    with failing_into(*rows):
        for row in rows:
            _time_import(row.system)  # Writes the bytecode, and fills the page cache.
        for _ in range(settings.repeats(3)):
            times = [[_time_import(row.system) for row in rows] for _ in range(15)]
            # In pairs, since a machine's speed drifts by more than the two differ.
            ratios += [first / second for first, second in times]
            for row, samples in zip(rows, zip(*times, strict=True), strict=True):
                row.repeats.append(Repeat(list(samples)))
    ours.checks.append(Check(median(ratios) if ratios else None, "ratio", "grpc", "≤", 1.5))
    yield from rows


def _time_import(module: str) -> float:
    with Processes(30) as processes:
        child = processes.python("-c", _PROGRAM.format(module), PYTHONDONTWRITEBYTECODE="")
        return float(child.expect("took"))
