"""Opens gRPC channels to a coordinator."""

import os
import socket
import threading
from typing import Any

import grpc

from coordsvc_proto.net.address import Address
from coordsvc_proto.net.credentials import Certificates
from coordsvc_proto.net.descriptors import canonical

HEALTH = "grpc.health.v1.Health"

PATIENCE = 15.0
"""With a silent peer, in seconds."""

_LONGEST_MS = 2**31 - 2
_OPTIONS = (
    # A proxy meant for downloads would cut long streams, and hide who is alive.
    ("grpc.enable_http_proxy", 0),
    # Otherwise two clients in one process would share a connection, and its fate.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_retries", 0),
    ("grpc.max_receive_message_length", -1),
    ("grpc.http2.max_pings_without_data", 0),
)

# gRPC takes these only from the environment, once, when the process first uses it.
_PROCESS_SETTINGS = {
    # Its fork handlers cannot run beside an open stream, and say so on stderr at every fork.
    "GRPC_ENABLE_FORK_SUPPORT": "0",
    # While Python holds the GIL, older releases answer pings only this often (default: 5 s).
    "GRPC_CLIENT_CHANNEL_BACKUP_POLL_INTERVAL_MS": "100",
    # It would print a line whenever a connection is closed, which is routine here.
    "GRPC_VERBOSITY": "ERROR",
}
_NUMERIC = socket.NI_NUMERICHOST | socket.NI_NUMERICSERV
_starting = threading.Lock()
_keeps_grpc_started: list[grpc.Channel] = []

dialled: set[Address] = set()
"""Every address that this process has opened a channel to. A forked child lets go of those."""


def start_grpc() -> None:
    """Starts gRPC with our settings, unless the program has started it or chosen its own."""
    with _starting:
        if _keeps_grpc_started:
            return
        ours = {name: value for name, value in _PROCESS_SETTINGS.items() if name not in os.environ}
        if os.environ.get("GRPC_TRACE"):  # Traces are logged at the level that we would hide.
            ours.pop("GRPC_VERBOSITY", None)
        os.environ.update(ours)
        try:
            # A channel connects only when it is used, and this one never is.
            _keeps_grpc_started.append(grpc.insecure_channel("ipv4:127.0.0.1:1", _OPTIONS))
        finally:
            for name in ours:
                del os.environ[name]


def resolve(address: Address) -> list[Address]:
    """Its numeric addresses, IPv4 first. Raises `OSError`."""
    try:
        found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    except UnicodeError as error:
        raise OSError(f"invalid host name: {error}") from None
    found.sort(key=lambda entry: entry[0] != socket.AF_INET)
    hosts = dict.fromkeys(socket.getnameinfo(entry[4], _NUMERIC)[0] for entry in found)
    return [Address(host, address.port) for host in hosts]


def try_resolve(address: Address) -> list[Address] | OSError:
    try:
        return resolve(address)
    except OSError as error:
        return error


def local_host(numeric: Address) -> str | None:
    """Asks the routing table: connecting a UDP socket sends nothing."""
    family = socket.AF_INET6 if ":" in numeric.host else socket.AF_INET
    try:
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(numeric)
            return socket.getnameinfo(probe.getsockname(), _NUMERIC)[0]
    except OSError:
        return None


def is_loopback(host: str) -> bool:
    """Takes a numeric one. None at all is no better for peers, so it counts."""
    return not host or host == "::1" or host.removeprefix("::ffff:").startswith("127.")


def milliseconds(seconds: float) -> int:
    """As gRPC's options take them."""
    return max(1, round(min(seconds * 1000, _LONGEST_MS)))


def open_channel(
    named: Address, numeric: Address, tls: Certificates | None, patience: float = PATIENCE
) -> grpc.Channel:
    """Its calls fail once the other end has been silent for `patience` seconds."""
    channel: grpc.Channel = open_with(grpc, named, numeric, tls, patience)
    return channel


def open_with(
    api: Any,
    named: Address,
    numeric: Address,
    tls: Certificates | None,
    patience: float = PATIENCE,
) -> Any:
    """`api` is `grpc` or `grpc.aio`."""
    dialled.add(canonical(*numeric))
    scheme = "ipv6" if ":" in numeric.host else "ipv4"
    target = f"{scheme}:{numeric}".replace("%", "%25")
    host = (tls and tls.server_name) or named.host
    options: list[tuple[str, int | str]] = [
        *_OPTIONS,
        ("grpc.default_authority", str(named._replace(host=host))),
        ("grpc.keepalive_time_ms", milliseconds(patience / 3)),
        # Both are needed: gRPC releases differ in which one ends an unanswered ping.
        ("grpc.keepalive_timeout_ms", milliseconds(patience * 2 / 3)),
        ("grpc.http2.ping_timeout_ms", milliseconds(patience * 2 / 3)),
    ]
    if patience < PATIENCE:
        # gRPC holds back pings for up to a second after one that gauges the bandwidth.
        options.append(("grpc.http2.bdp_probe", 0))
    if tls is None:
        return api.insecure_channel(target, options)
    # It is sent as the SNI, where a port would make the server log an error at each connection.
    options.append(("grpc.ssl_target_name_override", host))
    return api.secure_channel(target, grpc.ssl_channel_credentials(*tls.contents), options)
