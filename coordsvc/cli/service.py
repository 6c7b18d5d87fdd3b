"""What the commands that run until they are stopped have in common."""

import argparse
import asyncio
import logging
import resource
import signal
from contextlib import suppress

from coordsvc.cli.json_log import log_json_to_stderr
from coordsvc.cli.terminal import log_to_stderr
from coordsvc.relay import Relay
from coordsvc.server import Server, run_event_loop
from coordsvc.server.gc_tuning import collect_in_proportion

_log = logging.getLogger("coordsvc.server")


def add_log_format(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--log-format",
        type=lambda text: text.strip().lower(),
        choices=("text", "json"),
        default="text",
        help="json gives one object a line (default: text)",
    )


def run_until_stopped(service: Server | Relay, log_format: str) -> None:
    if log_format == "json":
        log_json_to_stderr()
    else:
        log_to_stderr(beside_workers=False)
    _take_all_descriptors()
    collect_in_proportion()
    run_event_loop(_serve(service))


def _take_all_descriptors() -> None:
    """Each worker needs one, and the usual soft limit is 1024."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


async def _serve(service: Server | Relay) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with service:
        await service.run_until(stop.wait())
    _log.info("stopped")
