"""What open connections need when the process forks or exits."""

import atexit
import os
import threading
from contextlib import suppress

from coordsvc_client._errors import InvalidRequest
from coordsvc_client._lifetime import BRIEFLY, Transport
from coordsvc_proto.net.channel import dialled
from coordsvc_proto.net.descriptors import as_socket, open_sockets, peer_of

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
        for descriptor in open_sockets():
            with suppress(OSError), as_socket(descriptor) as connection:
                if peer_of(connection) in dialled:
                    # Not closed: gRPC still holds the number, and the next file would get it.
                    os.dup2(nothing.fileno(), descriptor, inheritable=False)


def _close_all() -> None:
    """gRPC's threads must be out of its C core before the interpreter goes."""
    for transport in list(_open):
        closed = threading.Event()
        transport.close(closed.set)
        closed.wait(BRIEFLY)


os.register_at_fork(after_in_child=_after_fork_in_child)
atexit.register(_close_all)
