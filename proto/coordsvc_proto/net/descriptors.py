"""This process's sockets, found among its descriptors, since gRPC does not show its own."""

import os
import socket
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from coordsvc_proto.net.address import Address

# Told that a socket is non-blocking, Python leaves its flags alone, which its owner shares.
_AS_IT_IS = socket.SOCK_STREAM | getattr(socket, "SOCK_NONBLOCK", 0)


def open_sockets() -> dict[int, int]:
    """The inode of each, by its descriptor."""
    try:
        descriptors = list(map(int, os.listdir("/dev/fd")))  # noqa: PTH208 (Much faster.)
    except OSError:  # None is left to list them with, so every one is in use.
        descriptors = list(range(os.sysconf("SC_OPEN_MAX")))
    found = {}
    for descriptor in descriptors:
        with suppress(OSError):
            if stat.S_ISSOCK((status := os.fstat(descriptor)).st_mode):
                found[descriptor] = status.st_ino
    return found


@contextmanager
def as_socket(descriptor: int) -> Iterator[socket.socket]:
    """The descriptor stays open afterwards. Raises `OSError` if it is no socket by now."""
    borrowed = socket.socket(type=_AS_IT_IS, fileno=descriptor)
    try:
        yield borrowed
    finally:
        borrowed.detach()


def peer_of(connection: socket.socket) -> Address | None:
    """None unless it is an internet socket. Raises `OSError` if it is not connected."""
    peer = connection.getpeername()
    return canonical(*peer[:2]) if isinstance(peer, tuple) else None


def canonical(host: str, port: int) -> Address:
    """One spelling of a numeric address, to compare peers by."""
    return Address(host.partition("%")[0].removeprefix("::ffff:"), port)
