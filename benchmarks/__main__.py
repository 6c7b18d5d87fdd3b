"""Measures coordsvc beside its peers, prints one table, and writes it with JSON and a plot."""

import argparse
import resource
import shlex
import signal
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.arguments import count, one_of, parser_for
from benchmarks.plot import draw
from benchmarks.processes import ROOT
from benchmarks.results import Row
from benchmarks.runs import Run, merged
from benchmarks.sections import (
    barrier,
    diloco,
    goodput,
    groups,
    growth,
    imports,
    real_model,
    scale,
    shared,
    stall,
    step_round,
    store,
    training,
)
from benchmarks.sections.parameter_server import pauses, rate, tables, transfer
from benchmarks.settings import Settings, progress
from benchmarks.systems import SYSTEMS
from benchmarks.table import markdown

SECTIONS: dict[str, Callable[[Settings], Iterator[Row]]] = {
    "stall": stall.measure,
    "goodput": goodput.measure,
    "steady": goodput.steady_state,
    "barrier": barrier.measure,
    "round": step_round.measure,
    "shared": shared.measure,
    "store": store.measure,
    "growth": growth.measure,
    "scale": scale.measure,
    "import": imports.measure,
    "step": training.step_cost,
    "sum": training.large_sums,
    "leaves": training.many_leaves,
    "copy": training.copies,
    "abort": training.aborts,
    "groups": groups.measure,
    "memory": real_model.peak_memory,
    "digests": real_model.digests,
    "ps-rate": rate.measure,
    "ps-transfer": transfer.measure,
    "ps-tables": tables.measure,
    "ps-pauses": pauses.measure,
    "diloco": diloco.measure,
}


def parse(argv: list[str]) -> argparse.Namespace:
    parser = parser_for("make bench ARGS=", __doc__)
    add = parser.add_argument
    sections = f"of {', '.join(SECTIONS)} (default: all)"
    add("sections", type=one_of(SECTIONS), nargs="*", metavar="SECTION", help=sections)
    add("--quick", action="store_true", help="small sizes, short runs, and one repeat")
    add("--sizes", type=_counts, default=(), metavar="N,...", help="the numbers of tasks")
    systems = f"those that begin so, of {', '.join(SYSTEMS)}"
    add("--systems", type=_systems, default=(), metavar="NAME,...", help=systems)
    add("--repeats", type=count, metavar="N", help="of each row, in fresh processes")
    add("--seconds", type=_seconds, help="for which each repeat passes barriers")
    add("--output", type=Path, default=ROOT / "bench-results", metavar="DIRECTORY")
    again = "measure nothing, and show these runs; a later file's rows replace an earlier one's"
    add("--report", type=Path, nargs="+", metavar="JSON", help=again)
    return parser.parse_args(argv)


def _counts(text: str) -> list[int]:
    return [count(each) for each in text.split(",")]


def _seconds(text: str) -> float:
    if not 0 < float(text) <= 30:
        raise argparse.ArgumentTypeError("give more than 0 seconds, and at most 30")
    return float(text)


def _systems(text: str) -> list[str]:
    for each in (chosen := text.split(",")):
        if not any(name.startswith(each) for name in SYSTEMS):
            raise argparse.ArgumentTypeError(f"{each!r} begins none of {', '.join(SYSTEMS)}")
    return chosen


def measure(run: Run, sections: list[str], settings: Settings) -> None:
    """Saves after each row, so that an interrupted run keeps what it has."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    path, began = settings.directory / f"{run.started[:19].replace(':', '')}.json", time.monotonic()
    progress(f"The results go to {path}")
    for name in sections:
        for row in SECTIONS[name](settings):
            run.rows.append(row)
            run.seconds = time.monotonic() - began
            run.save(path)


def report(runs: list[Run], directory: Path) -> None:
    table = markdown(runs)
    print(table)
    (directory / "table.md").write_text(table + "\n")
    caption = f"{runs[-1].hardware}; loopback; commit {runs[-1].commit}"
    (plot := directory / "plot.png").unlink(missing_ok=True)
    draw([row for _, row in merged(runs)], caption, plot)
    progress(f"The results are in {directory}")


def main(argv: list[str]) -> None:
    arguments = parse(argv)
    directory = arguments.output.absolute()
    directory.mkdir(parents=True, exist_ok=True)
    if arguments.report:
        try:
            runs = [Run.load(each) for each in arguments.report]
        except (OSError, ValueError, KeyError, TypeError) as error:
            sys.exit(f"--report takes the JSON files of earlier runs: {error!r}")
        report(runs, directory)
        return
    chosen = (arguments.sizes, arguments.systems, arguments.repeats, arguments.seconds)
    run = Run.begin(f"make bench ARGS={shlex.quote(shlex.join(argv))}" if argv else "make bench")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        measure(
            run, arguments.sections or list(SECTIONS), Settings(directory, arguments.quick, *chosen)
        )
    except KeyboardInterrupt:
        sys.exit("Interrupted, so the table is incomplete.")
    finally:
        report([run], directory)


if __name__ == "__main__":
    main(sys.argv[1:])
