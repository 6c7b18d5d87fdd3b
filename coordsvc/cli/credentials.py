"""The flags for tokens and certificates. Each stands in for a COORDSVC_ variable."""

import argparse
import os
from typing import NoReturn

from coordsvc.text import flag
from coordsvc_proto.checks import Invalid
from coordsvc_proto.net.credentials import (
    VARIABLES,
    Credentials,
    client_credentials,
)
from coordsvc_proto.net.environment import Environment

_HELP = {
    "token_file": "holds the token (or set COORDSVC_TOKEN)",
    "tls_ca": "use TLS, and trust the coordinator if this authority signed its certificate",
    "tls_cert": "the certificate to show",
    "tls_key": "that certificate's private key",
    "tls_server_name": "the name in the coordinator's certificate, if not the address's host",
}


def add_flags(
    parser: argparse.ArgumentParser, *, serving: bool = False
) -> "argparse._ArgumentGroup":
    group = parser.add_argument_group("access")
    for name, meaning in _HELP.items():
        if serving and name == "tls_ca":
            meaning = "mutual TLS: admit only clients whose certificate this authority signed"
        if not (serving and name == "tls_server_name"):
            metavar = "NAME" if name.endswith("name") else "FILE"
            group.add_argument(flag(name), metavar=metavar, help=meaning)
    refuse_token_flag(parser)
    return group


def refuse_token_flag(parser: argparse.ArgumentParser) -> None:
    """It is the obvious guess, so it gets the remedy."""
    parser.add_argument("--token", type=_refuse_a_token, help=argparse.SUPPRESS)


def of_client(arguments: argparse.Namespace) -> Credentials:
    return client_credentials(environment(arguments))


def given_flags(arguments: argparse.Namespace, prefix: str = "") -> list[str]:
    given = {name: getattr(arguments, name) for name in _HELP if name.startswith(prefix)}
    return [word for name, value in given.items() if value for word in (flag(name), value)]


def environment(arguments: argparse.Namespace) -> Environment:
    variables = dict(os.environ)
    for name in _HELP:
        if (value := getattr(arguments, name, None)) is not None:
            if not value.strip():  # As from a shell variable that is not set.
                raise Invalid(f"{flag(name)} is empty; give it a value, or leave it out")
            variables[VARIABLES[name]] = value
    if arguments.token_file is not None:
        variables.pop(VARIABLES["token"], None)
    return Environment(variables)


def _refuse_a_token(_: str) -> NoReturn:
    raise argparse.ArgumentTypeError(
        "every user of this machine can see flags; set COORDSVC_TOKEN, or give --token-file"
    )
