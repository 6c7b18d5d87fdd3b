"""Finding and binding the addresses to listen on, with errors that say what is wrong."""

import errno
import ipaddress
import socket

import grpc

from coordsvc.server.access.guard import Access
from coordsvc_proto.net.address import Address
from coordsvc_proto.net.channel import resolve


class ListenError(Exception):
    """The server cannot have its address. The message gives the cause and the remedy."""


def bind(
    server: grpc.aio.Server, access: Access, address: Address, numeric: list[Address]
) -> Address:
    port = address.port
    try:
        for each in numeric:
            port = access.add_port(server, str(each._replace(port=port)))
    except RuntimeError:
        raise ListenError(f"cannot listen on {address}; choose another address") from None
    return address._replace(port=port)


def from_here(address: Address) -> Address:
    loopback = {"0.0.0.0": "127.0.0.1", "::": "::1"}
    return address._replace(host=loopback.get(address.host, address.host))


def is_exposed(numeric: list[Address]) -> bool:
    return not all(ipaddress.ip_address(each.host).is_loopback for each in numeric)


def resolved(address: Address, flag: str) -> list[Address]:
    try:
        return resolve(address)
    except OSError as error:
        raise ListenError(f"cannot resolve {address.host}: {error}; check {flag}") from None


def bindable(address: Address, candidates: list[Address]) -> list[Address]:
    """The numeric addresses to bind. gRPC would not say why it cannot, or settle for some."""
    usable, reason = [], ""
    for each in candidates:
        family = socket.AF_INET6 if ":" in each.host else socket.AF_INET
        try:
            socket.create_server(each, family=family).close()
            usable.append(each)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise ListenError(
                    f"{address} is already in use; stop what listens there, or choose another port"
                ) from None
            reason = str(error.strerror).partition(" (")[0]
    if not usable:
        raise ListenError(f"cannot listen on {address}: {reason}; choose another address")
    return usable
