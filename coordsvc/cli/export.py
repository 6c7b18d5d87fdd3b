"""Write a training run's checkpoint as an Orbax CheckpointManager would."""

import argparse
import logging
from importlib.util import find_spec

from coordsvc.cli import options
from coordsvc.launch import StartError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="CHECKPOINTS", help="the run's directory, or its URL")
    parser.add_argument("target", metavar="DIRECTORY", help="the manager's directory, or its URL")
    parser.add_argument(
        "--step", type=options.whole_number(0), metavar="N", help="default: the latest good one"
    )


def main(arguments: argparse.Namespace) -> int:
    if not (find_spec("jax") and find_spec("tensorstore")):
        raise StartError("it needs JAX and Orbax; install coordsvc with its jax extra")
    from coordsvc_client.jax import Checkpoints

    logging.basicConfig(format="coordsvc export: %(message)s")
    step = Checkpoints(arguments.source).export(arguments.target, arguments.step)
    print(f"step {step} is exported to {arguments.target!r}")
    return 0
