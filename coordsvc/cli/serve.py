"""Run a coordinator until SIGTERM or Ctrl-C."""

import argparse
import asyncio
import logging
import signal

from coordsvc.cli import options
from coordsvc.cli.json_log import log_json_to_stderr
from coordsvc.cli.terminal import log_to_stderr
from coordsvc.core import Timing
from coordsvc.server import Server, run_event_loop
from coordsvc.store import DEFAULT_STORE, parse_store
from coordsvc_client._address import DEFAULT_ADDRESS

_log = logging.getLogger("coordsvc.server")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_server_flags(parser, DEFAULT_ADDRESS)
    parser.add_argument(
        "--store",
        default=DEFAULT_STORE,
        help="sqlite:PATH, etcd://HOSTS/PREFIX or memory (default: %(default)s)",
    )
    parser.add_argument(
        "--recovery-grace",
        type=options.seconds,
        default=Timing().recovery_grace,
        metavar="SECONDS",
        help="how long tasks may take to return after a restart or failover (default: %(default)g)",
    )
    parser.add_argument(
        "--log-format",
        type=lambda text: text.strip().lower(),
        choices=("text", "json"),
        default="text",
        help="json gives one object a line (default: text)",
    )


def main(arguments: argparse.Namespace) -> int:
    store = parse_store(arguments.store)
    server = options.make_server(arguments, DEFAULT_ADDRESS, store, arguments.recovery_grace)
    if arguments.log_format == "json":
        log_json_to_stderr()
    else:
        log_to_stderr(beside_workers=False)
    run_event_loop(_serve(server))
    return 0


async def _serve(server: Server) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with server:
        await server.run_until(stop.wait())
    _log.info("stopped")
