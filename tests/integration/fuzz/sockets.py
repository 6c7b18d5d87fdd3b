"""Loopback connections for the data port's targets, and the checks that all of them share."""

import atexit
import socket
import struct
import threading
import tracemalloc
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cache
from unittest import mock

from coordsvc_client.jax._mesh.links import Link, WaitLimit

PATIENCE = 20
"""Only a hang takes this long."""
# Room for JAX to compile a conversion, and for JSON's objects, which outweigh their text.
_SPARE_BYTES = 8 << 20
_BYTES_PER_INPUT_BYTE = 100


@contextmanager
def tidy(input_size):
    """Checks that the block leaves no socket or thread behind, and allocates little."""
    listener()
    made, before, init = [], set(threading.enumerate()), socket.socket.__init__

    def noting(self, *arguments, **keywords):
        init(self, *arguments, **keywords)
        made.append(self)  # So the garbage collector cannot close it for the product.

    tracemalloc.start()
    try:
        with mock.patch.object(socket.socket, "__init__", noting), ExitStack() as stack:
            yield stack
        peak = tracemalloc.get_traced_memory()[1]
        for thread in set(threading.enumerate()) - before:
            if thread.name.startswith("coordsvc"):
                thread.join(PATIENCE)
                assert not thread.is_alive(), f"the thread {thread.name} was left running"
        assert all(each.fileno() < 0 for each in made), "a socket was left open"
        allowed = _SPARE_BYTES + _BYTES_PER_INPUT_BYTE * input_size
        assert peak < allowed, f"{input_size:,} bytes of input took {peak:,} of memory"
    finally:
        tracemalloc.stop()
        for each in made:
            each.close()


@cache
def listener():
    """One for all inputs. A port for each would use them all up, as closed ones linger."""
    opened = socket.create_server(("127.0.0.1", 0))
    opened.settimeout(PATIENCE)
    atexit.register(opened.close)
    return opened


def accept(stack):
    far = abrupt(stack.enter_context(listener().accept()[0]))
    far.settimeout(PATIENCE)
    return far


def connected(stack):
    """A link for the product, and the socket at its other end."""
    near = socket.create_connection(listener().getsockname(), PATIENCE)
    return stack.enter_context(closing(Link(near, "the peer"))), accept(stack)


def abrupt(connection):
    """Closing it will now reset the connection, and nothing of it lingers."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    return connection


def ending(choices):
    """Silence is rare, since each costs a real wait."""
    return "silence" if choices.one_in(16) else choices.pick(["end", "end", "end", "reset"])


def say(connection, data, then):
    with suppress(OSError):  # The product may have hung up already.
        connection.sendall(data)
        if then == "end":
            connection.shutdown(socket.SHUT_WR)
    if then == "reset":
        connection.close()


def hear(connection, size):
    """Less than `size` if the other end hangs up."""
    data = b""
    with suppress(ConnectionError):
        while len(data) < size and (more := connection.recv(size - len(data))):
            data += more
    return data


def patience(*, expect_silence=False):
    """A timeout is an outcome only if the peer is silent. Otherwise it is a hang."""
    return WaitLimit(0.001) if expect_silence else _Watchful(PATIENCE, lambda: None)


class _Watchful(WaitLimit):
    def wait(self, ready):
        assert super().wait(ready), "it hung"
        return True
