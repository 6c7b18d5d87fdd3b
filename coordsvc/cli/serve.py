"""Run a coordinator until SIGTERM or Ctrl-C."""

import argparse
import asyncio
import logging
import resource
import signal
from contextlib import suppress

from coordsvc.cli import access, jax_flags, options
from coordsvc.cli.json_log import log_json_to_stderr
from coordsvc.cli.terminal import log_to_stderr
from coordsvc.core import Timing
from coordsvc.server import Server, run_event_loop
from coordsvc.server.garbage import collect_in_proportion
from coordsvc.store import DEFAULT_STORE, parse_store
from coordsvc_client._address import DEFAULT_ADDRESS
from coordsvc_client._credentials import Certificates, read_certificates
from coordsvc_proto.checks import Invalid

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
    jax_flags.add_to_serve(parser)
    access.add_flags(parser, serving=True)
    add = parser.add_argument_group("TLS to etcd").add_argument
    add("--etcd-ca", metavar="FILE", help="the authority that signed its members' certificates")
    add("--etcd-cert", metavar="FILE", help="this coordinator's certificate, if etcd asks for one")
    add("--etcd-key", metavar="FILE", help="that certificate's private key")


def main(arguments: argparse.Namespace) -> int:
    allowed = access.of_server(arguments)
    jax = jax_flags.of_serve(arguments)
    store = parse_store(arguments.store, _etcd_certificates(arguments))
    server = options.make_server(
        arguments, DEFAULT_ADDRESS, allowed, store, arguments.recovery_grace, jax
    )
    if arguments.log_format == "json":
        log_json_to_stderr()
    else:
        log_to_stderr(beside_workers=False)
    _take_all_descriptors()
    collect_in_proportion()
    run_event_loop(_serve(server))
    return 0


def _etcd_certificates(arguments: argparse.Namespace) -> Certificates | None:
    files = (arguments.etcd_ca, arguments.etcd_cert, arguments.etcd_key)
    if files == (None, None, None):
        return None
    if arguments.etcd_ca is None:
        raise Invalid("TLS to etcd needs the authority that signed its members; give --etcd-ca")
    return read_certificates(*files)


def _take_all_descriptors() -> None:
    """Each worker needs one, and the usual soft limit is 1024."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


async def _serve(server: Server) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with server:
        await server.run_until(stop.wait())
    _log.info("stopped")
