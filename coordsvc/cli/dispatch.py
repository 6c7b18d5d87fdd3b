"""Parses the command line, runs the command, and turns its errors into an exit status."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from importlib.metadata import version

from coordsvc.cli import abort, access, chaos, delete, demo, exclude, relay, run, serve, status
from coordsvc.launch import StartError
from coordsvc.server import ListenError
from coordsvc.store import StoreError
from coordsvc.text import printable
from coordsvc_client import CoordinationError
from coordsvc_client._channel import start_grpc
from coordsvc_proto.checks import Invalid

_COMMANDS = (serve, relay, run, status, exclude, abort, delete, demo, chaos)


def dispatch(argv: Sequence[str] | None) -> int:
    parser = argparse.ArgumentParser(
        prog="coordsvc",
        description="Barriers for workers that keep training while one of them is preempted.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"coordsvc {version('coordsvc')}")
    access.refuse_token_flag(parser)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in _COMMANDS:
        name = module.__name__.rpartition(".")[2]
        # No abbreviations: a flag added later would break the scripts that rely on one.
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        module.add_arguments(command)
        command.set_defaults(main=module.main, name=name)
    arguments = parser.parse_args(argv)
    start_grpc()
    try:
        exit_status: int = arguments.main(arguments)
        sys.stdout.flush()
    except (Invalid, CoordinationError, ListenError, StartError, StoreError) as error:
        print(f"coordsvc {arguments.name}: {printable(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, Invalid) else 1
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Or Python would try to flush it again.
        return 128 + signal.SIGPIPE
    return exit_status
