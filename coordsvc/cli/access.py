"""Whom a coordinator or a relay lets in, from its flags."""

import argparse
import base64
import re
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from coordsvc.cli import credentials
from coordsvc.server.access.guard import Access
from coordsvc_proto.checks import Invalid
from coordsvc_proto.net.credentials import (
    Credentials,
    Pem,
    find_certificates,
    find_token,
)

# How each starts in DER.
_UNUSABLE_KEYS = {
    "Ed25519": "302a300506032b6570",
    "Ed448": "3043300506032b6571",
    "P-521": "06052b81040023038186",
}


def add_flags(parser: argparse.ArgumentParser, *, relaying: bool = False) -> None:
    add = credentials.add_flags(parser, serving=not relaying).add_argument
    add("--insecure", action="store_true", help="allow any address with no token or mutual TLS")
    if relaying:
        meaning = "show --tls-cert only to the tasks, and ask them for none (default: mutual TLS)"
        add("--one-way-tls", action="store_true", help=meaning)


def of_server(arguments: argparse.Namespace) -> Access:
    environment = credentials.environment(arguments)
    return _checked(
        Access(find_token(environment), find_certificates(environment), arguments.insecure)
    )


def of_embedded(workers: Credentials) -> Access:
    """The coordinator and its workers show the same certificate."""
    return _checked(Access(workers.token, workers.tls))


def of_relay(arguments: argparse.Namespace) -> tuple[Access, Credentials]:
    """What it asks of its tasks, and what it shows the coordinator: never more than the first."""
    upward = credentials.of_client(arguments)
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
