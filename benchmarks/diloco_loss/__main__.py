"""Trains the model of examples/diloco in several ways, and compares their held-out losses.

The job with kills runs first. While a worker is away the others go on, so that job trains on fewer
tokens than its steps would suggest. The others then get as many tokens as entered its model,
rounded up to a whole window, and each job's learning rate falls to 0 at its own end. Two more jobs
show what the same steps give: DiLoCo with no kill, and one worker.
"""

import argparse
import math
import os
import signal
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from benchmarks.arguments import count, parser_for
from benchmarks.diloco_loss import jobs, report
from benchmarks.diloco_loss.plan import JOBS, KILLS, SYNC_EVERY, UNHARMED, WORKERS, Job
from benchmarks.processes import ROOT, Failed
from benchmarks.runs import Run

_COMMAND = "python -m benchmarks.diloco_loss"


def parse(argv: list[str]) -> argparse.Namespace:
    parser = parser_for(_COMMAND, __doc__)
    add = parser.add_argument
    add(
        "--windows", type=count, default=52, metavar="N", help="of the job with kills (default: 52)"
    )
    add("--seed", type=count, default=1, metavar="N", help="of the first weights (default: 1)")
    add("--plot", type=Path, default=ROOT / "docs/guides/diloco-loss.png", metavar="PNG")
    arguments = parser.parse_args(argv)
    if not arguments.plot.parent.is_dir():
        parser.error(f"there is no directory {arguments.plot.parent}")
    if not find_spec("matplotlib"):
        parser.error('the plot needs Matplotlib; run pip install "matplotlib>=3.8"')
    return arguments


def measure(windows: int, seed: int, directory: Path) -> dict[Job, jobs.Result]:
    def run(job: Job, steps: int) -> jobs.Result:
        print(f"{job.label}: {steps:,} steps", file=sys.stderr)
        result = jobs.run(job, steps, seed, directory)
        print(f"  loss {result.loss:.4f} after {result.tokens:,} tokens", file=sys.stderr)
        return result

    with_kills = run(KILLS, windows * SYNC_EVERY)
    steps = math.ceil(with_kills.batches / (WORKERS * SYNC_EVERY)) * SYNC_EVERY
    done = {KILLS: with_kills, UNHARMED: run(UNHARMED, with_kills.steps)}
    return {job: done.get(job) or run(job, steps * job.stretch) for job in JOBS.values()}


def main(argv: list[str]) -> None:
    arguments, run = parse(argv), Run.begin(" ".join([_COMMAND, *argv]))
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    began = os.times()
    with tempfile.TemporaryDirectory() as directory:
        # The workers all compile the same functions.
        os.environ["JAX_COMPILATION_CACHE_DIR"] = directory
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        try:
            results = measure(arguments.windows, arguments.seed, Path(directory))
        except Failed as failure:
            sys.exit(f"The comparison failed: {failure}")
        except KeyboardInterrupt:
            sys.exit("Interrupted.")
    run.seconds = os.times().elapsed - began.elapsed
    print(report.table(results), run.summary, sep="\n\n")
    report.draw(results, arguments.plot)


if __name__ == "__main__":
    main(sys.argv[1:])
