"""The `coordsvc` command. Ctrl-C prints a traceback until `main` runs, so import little here."""

import signal
from collections.abc import Sequence

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    # An import may swallow KeyboardInterrupt or turn it into another error, so die outright.
    previous = signal.getsignal(signal.SIGINT)
    if previous is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    from coordsvc.cli.dispatch import dispatch

    try:
        signal.signal(signal.SIGINT, previous)
        return dispatch(argv)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
