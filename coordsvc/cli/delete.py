"""Forget a job and its keys, and free its name. Its clients get JobFailed."""

import argparse

from coordsvc.cli import options
from coordsvc_proto.admin import DeleteJobRequest
from coordsvc_proto.messages import Done


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("job", metavar="JOB")
    options.add_address(parser)


def main(arguments: argparse.Namespace) -> int:
    options.ask_coordinator(arguments, DeleteJobRequest(arguments.job), Done)
    print(f"job {arguments.job!r} is deleted")
    return 0
