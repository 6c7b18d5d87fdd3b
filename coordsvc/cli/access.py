"""The flags for tokens and certificates. Each stands in for a COORDSVC_ variable."""

import argparse
import base64
import os
import re
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NoReturn

from coordsvc.server.access import Access
from coordsvc.text import flag
from coordsvc_client._credentials import (
    VARIABLES,
    Credentials,
    Pem,
    client_credentials,
    find_certificates,
    find_token,
)
from coordsvc_client._environment import Environment
from coordsvc_proto.checks import Invalid

_HELP = {
    "token_file": "holds the token (or set COORDSVC_TOKEN)",
    "tls_ca": "use TLS, and trust the coordinator if this authority signed its certificate",
    "tls_cert": "the certificate to show",
    "tls_key": "that certificate's private key",
    "tls_server_name": "the name in the coordinator's certificate, if not the address's host",
}
# How each starts in DER.
_UNUSABLE_KEYS = {
    "Ed25519": "302a300506032b6570",
    "Ed448": "3043300506032b6571",
    "P-521": "06052b81040023038186",
}


def add_flags(
    parser: argparse.ArgumentParser, *, serving: bool = False, relaying: bool = False
) -> None:
    add = parser.add_argument_group("access").add_argument
    for name, meaning in _HELP.items():
        if serving and name == "tls_ca":
            meaning = "mutual TLS: admit only clients whose certificate this authority signed"
        if not (serving and name == "tls_server_name"):
            add(flag(name), metavar="NAME" if name.endswith("name") else "FILE", help=meaning)
    refuse_token_flag(parser)
    if serving or relaying:
        add("--insecure", action="store_true", help="allow any address with no token or mutual TLS")
    if relaying:
        meaning = "show --tls-cert only to the tasks, and ask them for none (default: mutual TLS)"
        add("--one-way-tls", action="store_true", help=meaning)


def refuse_token_flag(parser: argparse.ArgumentParser) -> None:
    """Or argparse would repeat the token, as an argument that it does not know."""
    parser.add_argument("--token", type=_refuse_a_token, help=argparse.SUPPRESS)


def credentials(arguments: argparse.Namespace) -> Credentials:
    return client_credentials(_environment(arguments))


def of_server(arguments: argparse.Namespace) -> Access:
    environment = _environment(arguments)
    return _checked(
        Access(find_token(environment), find_certificates(environment), arguments.insecure)
    )


def of_embedded(workers: Credentials) -> Access:
    """The coordinator and its workers show the same certificate."""
    return _checked(Access(workers.token, workers.tls))


def of_relay(arguments: argparse.Namespace) -> tuple[Access, Credentials]:
    """What it asks of its tasks, and what it shows the coordinator: never more than the first."""
    upward = credentials(arguments)
    if (tls := upward.tls) is None or tls.cert is None:
        if arguments.one_way_tls:
            raise Invalid("--one-way-tls needs --tls-ca, --tls-cert and --tls-key; give all three")
        return Access(upward.token, None, arguments.insecure), upward
    if arguments.one_way_tls:
        upward = replace(upward, tls=replace(tls, cert=None, key=None))
        tls = replace(tls, ca=None)
    return _checked(Access(upward.token, tls, arguments.insecure)), upward


@contextmanager
def with_a_token(given: Credentials) -> Iterator[tuple[Credentials, list[str]]]:
    """Makes one if there is none, with the flags by which this user's commands can read it."""
    if given.token:
        yield given, []
        return
    with tempfile.NamedTemporaryFile("w", prefix="coordsvc-token-") as file:
        print(token := secrets.token_hex(32), file=file, flush=True)
        yield replace(given, token=token), ["--token-file", file.name]


def given_flags(arguments: argparse.Namespace, prefix: str = "") -> list[str]:
    given = {name: getattr(arguments, name) for name in _HELP if name.startswith(prefix)}
    return [word for name, value in given.items() if value for word in (flag(name), value)]


def _environment(arguments: argparse.Namespace) -> Environment:
    variables = dict(os.environ)
    for name in _HELP:
        if (value := getattr(arguments, name, None)) is not None:
            if not value.strip():  # As from a shell variable that is not set.
                raise Invalid(f"{flag(name)} is empty; give it a value, or leave it out")
            variables[VARIABLES[name]] = value
    if arguments.token_file is not None:
        variables.pop(VARIABLES["token"], None)
    return Environment(variables)


def _checked(access: Access) -> Access:
    if access.tls is None:
        return access
    if access.tls.cert is None:
        raise Invalid(
            "with TLS the coordinator needs a certificate; give --tls-cert and --tls-key, "
            "or unset the COORDSVC_TLS_ variables"
        )
    _check_key(access.tls.cert)
    return access


def _check_key(certificate: Pem) -> None:
    """gRPC would start with it and fail every handshake, which clients take for an outage."""
    first = re.search(rb"BEGIN CERTIFICATE-----([^-]*)", certificate.data)
    der = base64.b64decode(first[1]) if first else b""
    for kind, start in _UNUSABLE_KEYS.items():
        if bytes.fromhex(start) in der:
            raise Invalid(
                f"{certificate.path} has a key that gRPC cannot use ({kind}); make the "
                "certificate with an RSA, P-256 or P-384 key"
            )


def _refuse_a_token(_: str) -> NoReturn:
    raise argparse.ArgumentTypeError(
        "every user of this machine can see flags; set COORDSVC_TOKEN, or give --token-file"
    )
