"""Flags that several commands share."""

import argparse
import math
import os
from collections.abc import Callable
from typing import TypeVar

from coordsvc.cli import access
from coordsvc.core import Timing
from coordsvc.server import Server
from coordsvc.server.access import Access
from coordsvc.server.server import DEFAULT_HEARTBEAT_TIMEOUT
from coordsvc.server.xla import JaxSettings
from coordsvc.store import Store
from coordsvc.text import flag
from coordsvc_client._address import DEFAULT_ADDRESS, Address, parse_address, parse_addresses
from coordsvc_client._admin import ask
from coordsvc_client._environment import Environment
from coordsvc_proto import admin
from coordsvc_proto.checks import Invalid

_R = TypeVar("_R")

_TIMING = Timing()
_TIMEOUTS = {
    "reconnect_grace": (_TIMING.reconnect_grace, "a closed connection may stay closed"),
    "heartbeat_timeout": (DEFAULT_HEARTBEAT_TIMEOUT, "a connection may stay silent"),
    "join_timeout": (_TIMING.join_timeout, "a job that lost every task waits for all of them"),
    "job_ttl": (_TIMING.job_ttl, "a job with no client is remembered"),
}
_SHORTEST_HEARTBEAT = 0.1
_HTTP_PORT = 8480


def seconds(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds, such as 10 or 0.5")
    return value


def whole_number(lowest: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.strip().isdecimal() or int(text) < lowest:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {lowest} up")
        return int(text)

    return parse


def program(arguments: argparse.Namespace) -> list[str]:
    """The workers' command. argparse leaves the -- before it."""
    words: list[str] = arguments.command
    return words[1:] if words[:1] == ["--"] else words


def add_address(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--address", help=f"the coordinator (default: COORDSVC_ADDRESS, or {DEFAULT_ADDRESS})"
    )
    access.add_flags(parser)


def given_addresses(arguments: argparse.Namespace) -> list[Address]:
    if arguments.address is None:
        return Environment(os.environ).addresses(None)
    return parse_addresses(arguments.address, "--address")


def ask_coordinator(arguments: argparse.Namespace, command: admin.Command, kind: type[_R]) -> _R:
    addresses = given_addresses(arguments)
    if "credentials" not in arguments:  # Once, since a token file may be a pipe.
        arguments.credentials = access.credentials(arguments)
    return ask(addresses, command, kind, credentials=arguments.credentials)


def add_server_flags(parser: "argparse._ActionsContainer", listen: str) -> None:
    parser.add_argument(
        "--listen", metavar="ADDRESS", help=f"port 0 takes any free port (default: {listen})"
    )
    parser.add_argument(
        "--http-listen", metavar="ADDRESS", help="serve a status page and Prometheus metrics there"
    )
    for name, (default, meaning) in _TIMEOUTS.items():
        parser.add_argument(
            flag(name),
            type=seconds,
            metavar="SECONDS",
            help=f"how long {meaning} (default: {default:g})",
        )


def given_server_flags(arguments: argparse.Namespace) -> list[str]:
    names = ("listen", "http_listen", *_TIMEOUTS)
    return [flag(name) for name in names if getattr(arguments, name) is not None]


def make_server(
    arguments: argparse.Namespace,
    listen: str,
    allowed: Access,
    store: Store | None = None,
    recovery_grace: float = _TIMING.recovery_grace,
    jax: JaxSettings | None = None,
) -> Server:
    values = {
        name: default if (given := getattr(arguments, name)) is None else given
        for name, (default, _) in _TIMEOUTS.items()
    }
    heartbeat_timeout = values.pop("heartbeat_timeout")
    if heartbeat_timeout < _SHORTEST_HEARTBEAT:
        raise Invalid(
            f"--heartbeat-timeout would drop healthy tasks; give {_SHORTEST_HEARTBEAT} or more"
        )
    text = listen if arguments.listen is None else arguments.listen
    address = parse_address(text, "--listen", any_port=True)
    http = arguments.http_listen
    if http is not None:
        http = parse_address(http, "--http-listen", any_port=True, default_port=_HTTP_PORT)
    timing = Timing(recovery_grace=recovery_grace, **values)
    return Server(address, timing, heartbeat_timeout, store, http, allowed, jax)
