"""Runs a command, and turns its errors into an exit status."""

import argparse
import os
import signal
import sys

from coordsvc.text import printable
from coordsvc_client import CoordinationError
from coordsvc_proto.checks import Invalid
from coordsvc_proto.net.channel import start_grpc


def dispatch(arguments: argparse.Namespace) -> int:
    start_grpc()
    try:
        exit_status: int = arguments.main(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Or Python would try to flush it again.
        return 128 + signal.SIGPIPE
    except Exception as error:
        if not _explains_itself(error):
            raise
        print(f"coordsvc {arguments.name}: {printable(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, Invalid) else 1
    return exit_status


def _explains_itself(error: Exception) -> bool:
    if isinstance(error, Invalid | CoordinationError):
        return True
    # Only now, since a command such as status needs none of these.
    from coordsvc.launch import StartError
    from coordsvc.server import ListenError
    from coordsvc.store import StoreError

    return isinstance(error, ListenError | StartError | StoreError)
