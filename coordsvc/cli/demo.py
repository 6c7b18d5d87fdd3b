"""Train a digit classifier on four JAX workers, and kill one of them on the way."""

import argparse
from importlib.util import find_spec
from pathlib import Path

from coordsvc.cli.terminal import log_to_stderr
from coordsvc.demo.director import run_demo
from coordsvc.demo.display import Display
from coordsvc.launch import StartError
from coordsvc.server import run_event_loop


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--timeline", type=Path, metavar="FILE", help="write the run there, as HTML"
    )


def main(arguments: argparse.Namespace) -> int:
    if not (find_spec("jax") and find_spec("sklearn")):
        raise StartError(
            "it needs JAX and scikit-learn; install coordsvc with its demo extra, "
            "or run: pip install jax scikit-learn"
        )
    display = Display()
    log_to_stderr(beside_workers=True, stream=display)
    return run_event_loop(run_demo(display, arguments.timeline))
