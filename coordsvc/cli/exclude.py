"""Drop a stuck task out of the current round, so that the others go on."""

import argparse

from coordsvc.cli import options
from coordsvc_proto.admin import ExcludeTaskRequest
from coordsvc_proto.messages import Done


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("job", metavar="JOB")
    parser.add_argument("task", metavar="TASK", type=options.whole_number(0))
    options.add_address(parser)


def main(arguments: argparse.Namespace) -> int:
    options.ask_coordinator(arguments, ExcludeTaskRequest(arguments.job, arguments.task), Done)
    print(f"task {arguments.task} is out of the round; it may rejoin at begin_loop")
    return 0
