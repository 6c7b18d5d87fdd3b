"""Fail a job: each of its clients gets JobFailed."""

import argparse

from coordsvc.cli import options
from coordsvc_proto.admin import AbortJobRequest
from coordsvc_proto.messages import Done


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("job", metavar="JOB")
    parser.add_argument("--reason", default="an operator asked for it", help="shown to the clients")
    options.add_address(parser)


def main(arguments: argparse.Namespace) -> int:
    options.ask_coordinator(arguments, AbortJobRequest(arguments.job, arguments.reason), Done)
    print(f"job {arguments.job!r} is aborted")
    return 0
