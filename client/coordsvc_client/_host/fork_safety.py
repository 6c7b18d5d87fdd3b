"""What open connections need when the process forks or exits."""

import atexit
import os
import socket
import stat
import threading
from contextlib import suppress

from coordsvc_client._errors import InvalidRequest
from coordsvc_client._lifetime import BRIEFLY, Transport
from coordsvc_proto.net.address import Address
from coordsvc_proto.net.channel import dialled

_open: set[Transport] = set()
_inherited_grpc = False


def register(transport: Transport) -> None:
    if _inherited_grpc:
        raise InvalidRequest(
            "this process was forked from one that had connected, and gRPC does not survive a "
            "fork; start it with 'spawn', or fork before the first connect"
        )
    _open.add(transport)


def unregister(transport: Transport) -> None:
    _open.discard(transport)


def _after_fork_in_child() -> None:
    """Lets go of the parent's connections, which would otherwise stay open after its death."""
    global _inherited_grpc
    _inherited_grpc = bool(dialled)
    if not _open:
        return
    _open.clear()
    # gRPC does not tell which descriptors are its own, so find them by their far end.
    with suppress(OSError), os.fdopen(os.open(os.devnull, os.O_RDONLY), "rb") as nothing:
        for descriptor in [int(entry.name) for entry in os.scandir("/dev/fd")]:
            if _peer_of(descriptor) in dialled:
                # Not closed: gRPC still holds the number, and the child's next file would get it.
                os.dup2(nothing.fileno(), descriptor, inheritable=False)


def _peer_of(descriptor: int) -> Address | None:
    try:
        if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
            return None
        # Told that it is non-blocking, Python leaves the flags alone, which the parent shares.
        probe = socket.socket(type=socket.SOCK_STREAM | _NONBLOCK, fileno=descriptor)
        try:
            peer = probe.getpeername()
        finally:
            probe.detach()
    except OSError:
        return None
    return Address(peer[0].removeprefix("::ffff:"), peer[1]) if isinstance(peer, tuple) else None


def _close_all() -> None:
    """gRPC's threads must be out of its C core before the interpreter goes."""
    for transport in list(_open):
        closed = threading.Event()
        transport.close(closed.set)
        closed.wait(BRIEFLY)


_NONBLOCK = getattr(socket, "SOCK_NONBLOCK", 0)
os.register_at_fork(after_in_child=_after_fork_in_child)
atexit.register(_close_all)
