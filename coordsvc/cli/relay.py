"""Carry the tasks of a host or a rack to the coordinator on one stream."""

import argparse

from coordsvc.cli import access, options
from coordsvc.cli.service import add_log_format, run_until_stopped
from coordsvc.relay import Relay
from coordsvc_proto.net.address import DEFAULT_ADDRESS, parse_address

_DEFAULT_PORT = 8478


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--address",
        help=f"the coordinator, or another relay (default: COORDSVC_ADDRESS, or {DEFAULT_ADDRESS})",
    )
    parser.add_argument(
        "--listen",
        default=f"127.0.0.1:{_DEFAULT_PORT}",
        metavar="ADDRESS",
        help="port 0 takes any free port (default: %(default)s)",
    )
    add_log_format(parser)
    access.add_flags(parser, relaying=True)


def main(arguments: argparse.Namespace) -> int:
    listen = parse_address(arguments.listen, "--listen", any_port=True, default_port=_DEFAULT_PORT)
    relay = Relay(listen, options.given_addresses(arguments), *access.of_relay(arguments))
    run_until_stopped(relay, arguments.log_format)
    return 0
