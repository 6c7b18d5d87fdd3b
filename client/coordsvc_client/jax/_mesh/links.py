"""TCP connections between workers, on which no wait outlasts the step that it serves."""

import select
import socket
import struct
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from coordsvc_client.jax._errors import StepAborted

_LOOK_UP_EVERY = 0.02
_PIECE_BYTES = 1 << 20
_LENGTH = struct.Struct("!I")
# The peer's kernel answers these probes, so they tell a dead path from a slow step, in 15 s.
_KEEPALIVE = {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 5}


class WaitLimit:
    """Says for how long, and until what news, a peer is waited for."""

    def __init__(self, timeout: float, objection: Callable[[], str | None] = lambda: None) -> None:
        self.timeout = timeout
        """For a peer that neither sends nor takes a byte."""
        self.last_wait = 0.0
        self.objection = objection

    def at_most(self, seconds: float) -> "WaitLimit":
        return WaitLimit(min(self.timeout, seconds), self.objection)

    def check(self) -> None:
        if (reason := self.objection()) is not None:
            raise StepAborted(reason)

    def wait(self, ready: Callable[[float], object]) -> bool:
        """False if the time ran out. `ready` blocks for at most the seconds that it is given."""
        began = time.monotonic()
        try:
            while not ready(_LOOK_UP_EVERY):
                self.check()
                if time.monotonic() - began > self.timeout:
                    return False
            return True
        finally:
            self.last_wait = time.monotonic() - began


class Link:
    """Any failure raises `StepAborted`. Any thread may close it, even while another uses it."""

    def __init__(self, connection: socket.socket, peer: str) -> None:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name in _KEEPALIVE.keys() & vars(socket):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _KEEPALIVE[name])
        self.socket = connection
        self.peer = peer
        self.sent = self.received = 0
        self.failed = False
        """It broke or fell silent, as opposed to being closed or abandoned at this end."""
        # Or a call could use the descriptor just after it has been closed and given to another.
        self._in_use = threading.Lock()

    def send_some(self, data: memoryview) -> int:
        count = self._move(self._send, data)
        self.sent += count
        return count

    def receive_some(self, into: memoryview) -> int:
        count = self._move(self._receive, into)
        self.received += count
        return count

    def send(self, data: bytes | memoryview, limit: WaitLimit) -> None:
        rest = memoryview(data)
        while rest := rest[self.send_some(rest) :]:
            limit.check()
            await_links(limit, sending=self)

    def receive_into(self, into: memoryview, limit: WaitLimit) -> None:
        # Asking for no bytes would look like the connection's end.
        while into and (into := into[self.receive_some(into) :]):
            limit.check()
            await_links(limit, receiving=self)

    def receive(self, size: int, limit: WaitLimit) -> bytes:
        """`size` may be only the peer's word, so memory is taken as the bytes come."""
        pieces = []
        for start in range(0, size, _PIECE_BYTES):
            pieces.append(bytearray(min(size - start, _PIECE_BYTES)))
            self.receive_into(memoryview(pieces[-1]), limit)
        return b"".join(pieces)

    def send_sized(self, data: bytes, limit: WaitLimit) -> None:
        self.send(_LENGTH.pack(len(data)) + data, limit)

    def receive_sized(self, limit: WaitLimit) -> bytes:
        [length] = _LENGTH.unpack(self.receive(_LENGTH.size, limit))
        return self.receive(length, limit)

    def has_room(self) -> bool:
        return self._polls(select.POLLOUT)

    def peer_has_hung_up(self) -> bool:
        """For a link on which this end only sends."""
        return self._polls(select.POLLIN)

    def close(self) -> None:
        with self._in_use:
            hang_up(self.socket)

    def _polls(self, event: int) -> bool:
        with self._in_use:
            if self.socket.fileno() < 0:
                return False
            (poll := select.poll()).register(self.socket, event)
            return bool(poll.poll(0))

    def _send(self, data: memoryview) -> int:
        return self.socket.send(data)

    def _receive(self, into: memoryview) -> int:
        if not (count := self.socket.recv_into(into)):
            raise ConnectionError(0, "it was closed")
        return count

    def _move(self, move: Callable[[memoryview], int], buffer: memoryview) -> int:
        with self._in_use:
            try:
                return move(buffer)
            except BlockingIOError:
                return 0
            except OSError as error:
                self.failed = self.failed or self.socket.fileno() >= 0
                cause = error.strerror
        raise StepAborted(f"the connection with {self.peer} broke: {cause}")


def hang_up(connection: socket.socket) -> None:
    """A forked data loader holds the socket too, so closing alone would tell the peer nothing."""
    with suppress(OSError):
        # An SSLSocket's own method would first turn TLS off.
        socket.socket.shutdown(connection, socket.SHUT_RDWR)
    connection.close()


def await_links(
    limit: WaitLimit, *, sending: Link | None = None, receiving: Link | None = None
) -> None:
    """Until either can go on."""
    poll = select.poll()
    for link, event in ((sending, select.POLLOUT), (receiving, select.POLLIN)):
        if link is not None:
            if (descriptor := link.socket.fileno()) < 0:
                return  # It has been closed, which its next use will say.
            poll.register(descriptor, event)

    def ready(seconds: float) -> object:
        # Another thread may close it meanwhile, and its descriptor be given to another socket.
        closed = any(each and each.socket.fileno() < 0 for each in (sending, receiving))
        return closed or poll.poll(seconds * 1000)

    if not limit.wait(ready):
        silent = receiving or sending
        assert silent is not None
        silent.failed = True
        raise StepAborted(f"{silent.peer} was silent for {limit.timeout:g} s")
