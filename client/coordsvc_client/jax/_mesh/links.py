"""TCP connections between workers, on which no wait outlasts the step that it serves."""

import select
import socket
import time
from collections.abc import Callable
from contextlib import suppress

from coordsvc_client.jax._errors import StepAborted

_LOOK_UP_EVERY = 0.02
_PIECE_BYTES = 1 << 20


class Patience:
    """Says for how long, and until what news, a peer is waited for."""

    def __init__(self, timeout: float, objection: Callable[[], str | None]) -> None:
        self.timeout = timeout
        """For a peer that neither sends nor takes a byte."""
        self.last_wait = 0.0
        self.objection = objection

    def check(self) -> None:
        if (reason := self.objection()) is not None:
            raise StepAborted(reason)

    def wait(self, ready: Callable[[float], object], what: str) -> None:
        """`ready` blocks for at most the seconds that it is given."""
        began = time.monotonic()
        try:
            while not ready(_LOOK_UP_EVERY):
                self.check()
                if time.monotonic() - began > self.timeout:
                    raise StepAborted(f"{what} for {self.timeout:g} s")
        finally:
            self.last_wait = time.monotonic() - began


class Link:
    """Any failure raises `StepAborted`."""

    def __init__(self, connection: socket.socket, peer: str) -> None:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connection
        self.peer = peer

    def send_some(self, data: memoryview) -> int:
        try:
            return self.socket.send(data)
        except BlockingIOError:
            return 0
        except OSError as error:
            raise self._broken(error.strerror) from None

    def receive_some(self, into: memoryview) -> int:
        try:
            count = self.socket.recv_into(into)
        except BlockingIOError:
            return 0
        except OSError as error:
            raise self._broken(error.strerror) from None
        if not count:
            raise self._broken("it was closed")
        return count

    def send(self, data: bytes | memoryview, patience: Patience) -> None:
        rest = memoryview(data)
        while rest := rest[self.send_some(rest) :]:
            patience.check()
            await_links(patience, sending=self)

    def receive_into(self, into: memoryview, patience: Patience) -> None:
        while into := into[self.receive_some(into) :]:
            patience.check()
            await_links(patience, receiving=self)

    def receive(self, size: int, patience: Patience) -> bytes:
        """`size` may be only the peer's word, so memory is taken as the bytes come."""
        pieces = []
        for start in range(0, size, _PIECE_BYTES):
            pieces.append(bytearray(min(size - start, _PIECE_BYTES)))
            self.receive_into(memoryview(pieces[-1]), patience)
        return b"".join(pieces)

    def close(self) -> None:
        hang_up(self.socket)

    def _broken(self, cause: str | None) -> StepAborted:
        return StepAborted(f"the connection with {self.peer} broke: {cause}")


def hang_up(connection: socket.socket) -> None:
    """A forked data loader holds the socket too, so closing alone would tell the peer nothing."""
    with suppress(OSError):
        # An SSLSocket's own method would first turn TLS off, under a thread that is sending.
        socket.socket.shutdown(connection, socket.SHUT_RDWR)
    connection.close()


def await_links(
    patience: Patience, *, sending: Link | None = None, receiving: Link | None = None
) -> None:
    """Until either can go on."""
    poll = select.poll()
    for link, event in ((sending, select.POLLOUT), (receiving, select.POLLIN)):
        if link is not None:
            poll.register(link.socket, event)
    silent = receiving or sending
    assert silent is not None
    patience.wait(lambda seconds: poll.poll(seconds * 1000), f"{silent.peer} was silent")
