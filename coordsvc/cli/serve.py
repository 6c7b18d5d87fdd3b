"""Run a coordinator until SIGTERM or Ctrl-C."""

import argparse

from coordsvc.cli import access, jax_flags, options, server_flags
from coordsvc.cli.service import add_log_format, run_until_stopped
from coordsvc.core import Timing
from coordsvc.store import DEFAULT_STORE, parse_store
from coordsvc_proto.checks import Invalid
from coordsvc_proto.net.address import DEFAULT_ADDRESS
from coordsvc_proto.net.credentials import Certificates, read_certificates


def add_arguments(parser: argparse.ArgumentParser) -> None:
    server_flags.add(parser, DEFAULT_ADDRESS)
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
    add_log_format(parser)
    jax_flags.add_to_serve(parser)
    access.add_flags(parser)
    add = parser.add_argument_group("TLS to etcd").add_argument
    add("--etcd-ca", metavar="FILE", help="the authority that signed its members' certificates")
    add("--etcd-cert", metavar="FILE", help="this coordinator's certificate, if etcd asks for one")
    add("--etcd-key", metavar="FILE", help="that certificate's private key")


def main(arguments: argparse.Namespace) -> int:
    allowed = access.of_server(arguments)
    jax = jax_flags.of_serve(arguments)
    store = parse_store(arguments.store, _etcd_certificates(arguments))
    server = server_flags.make_server(
        arguments, DEFAULT_ADDRESS, allowed, store, arguments.recovery_grace, jax
    )
    run_until_stopped(server, arguments.log_format)
    return 0


def _etcd_certificates(arguments: argparse.Namespace) -> Certificates | None:
    files = (arguments.etcd_ca, arguments.etcd_cert, arguments.etcd_key)
    if files == (None, None, None):
        return None
    if arguments.etcd_ca is None:
        raise Invalid("TLS to etcd needs the authority that signed its members; give --etcd-ca")
    return read_certificates(*files)
