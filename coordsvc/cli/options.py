"""Flags that several commands share. It leaves the server out, so that `status` starts fast."""

import argparse
import math
import os
from collections.abc import Callable
from typing import TypeVar

from coordsvc.admin_client import ask
from coordsvc.cli import credentials
from coordsvc_proto import admin
from coordsvc_proto.net.address import DEFAULT_ADDRESS, Address, parse_addresses
from coordsvc_proto.net.environment import Environment

_R = TypeVar("_R")

MIN_TASKS_HELP = "the fewest that may train (default: 1, or one group)"
GROUP_SIZE_HELP = "so many consecutive tasks are one replica, and restart as one (default: 1)"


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
    credentials.add_flags(parser)


def given_addresses(arguments: argparse.Namespace) -> list[Address]:
    if arguments.address is None:
        return Environment(os.environ).addresses(None)
    return parse_addresses(arguments.address, "--address")


def ask_coordinator(arguments: argparse.Namespace, command: admin.Command, kind: type[_R]) -> _R:
    addresses = given_addresses(arguments)
    if "credentials" not in arguments:  # Once, since a token file may be a pipe.
        arguments.credentials = credentials.of_client(arguments)
    return ask(addresses, command, kind, credentials=arguments.credentials)
