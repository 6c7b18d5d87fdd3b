"""A worker's network: a loopback proxy to its addresses that can be cut, stalled or slowed."""

import asyncio
from collections import deque
from functools import partial
from typing import cast

from coordsvc.background import start_logged
from coordsvc_proto.net.address import Address

_FRAME_HEADER, _DATA_FRAME = 9, 0  # Of HTTP/2.


class Proxy:
    """What it holds back is delivered later, as TCP would resend it, unless it is cut first."""

    def __init__(self, *targets: Address) -> None:
        self._targets = targets
        self._servers: list[asyncio.Server] = []
        self.refusing = self.holds_requests = self.holds_replies = False
        self.delay = 0.0
        self.hindered = 0
        """How many connections it has cut or refused, and how many writes it has held or slowed."""
        self.ends: set[_End] = set()

    async def start(self) -> None:
        loop = asyncio.get_running_loop()
        for target in self._targets:
            server = await loop.create_server(partial(_End, self, target), "127.0.0.1", 0)
            self._servers.append(server)
        self.addresses = [Address(*each.sockets[0].getsockname()) for each in self._servers]
        """One for each target."""
        self.address = self.addresses[0]

    @property
    def holds_an_answer(self) -> bool:
        """Not just pings, that is."""
        return any(not end.faces_worker and _has_data_frame(end.backlog) for end in self.ends)

    def cut(self) -> None:
        self.refusing = True
        self.drop_connections()

    def drop_connections(self) -> None:
        self.hindered += len(self.ends)
        for end in list(self.ends):
            end.abort()

    def black_hole(self) -> None:
        self.holds_requests = self.holds_replies = True

    def slow_down(self, delay: float) -> None:
        self.delay = delay

    def heal(self) -> None:
        self.refusing = self.holds_requests = self.holds_replies = False
        self.delay = 0.0
        for end in list(self.ends):
            end.forward()

    def close(self) -> None:
        for server in self._servers:
            server.close()
        self.cut()


class _End(asyncio.Protocol):
    """One of the two sockets of a connection. It forwards what it reads to the other."""

    def __init__(self, proxy: Proxy, target: Address, other: "_End | None" = None) -> None:
        self.faces_worker = other is None
        self.backlog: deque[tuple[float, bytes | None]] = deque()
        """When each write is due. None is the end of the connection."""
        self._proxy = proxy
        self._target = target
        self._other = other
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._dialling: asyncio.Task[None] | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._proxy.ends.add(self)
        if self._other is not None:
            self._other._other = self
            self._other.forward()
        elif self._proxy.refusing:
            self._proxy.hindered += 1
            self.abort()
        else:
            self._dialling = start_logged(self._dial())

    def data_received(self, data: bytes) -> None:
        self._proxy.hindered += bool(self._held or self._proxy.delay)
        self._queue(data)

    def connection_lost(self, error: Exception | None) -> None:
        if self in self._proxy.ends:
            self._queue(None)

    def abort(self) -> None:
        self._proxy.ends.discard(self)
        self.backlog.clear()
        self._transport.abort()
        if self._dialling is not None:
            self._dialling.cancel()

    def forward(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        while self.backlog and self._other is not None and not self._held:
            due, data = self.backlog[0]
            if due > self._loop.time():
                self._timer = self._loop.call_at(due, self.forward)
                return
            self.backlog.popleft()
            if data is None:
                self._proxy.ends.discard(self)
                self._other._transport.close()
            elif not self._other._transport.is_closing():
                self._other._transport.write(data)

    @property
    def _held(self) -> bool:
        return self._proxy.holds_requests if self.faces_worker else self._proxy.holds_replies

    def _queue(self, data: bytes | None) -> None:
        self.backlog.append((self._loop.time() + self._proxy.delay, data))
        self.forward()

    async def _dial(self) -> None:
        try:
            far_end = partial(_End, self._proxy, self._target, self)
            await self._loop.create_connection(far_end, *self._target)
        except OSError:
            self._dialling = None
            self.abort()


def _has_data_frame(backlog: deque[tuple[float, bytes | None]]) -> bool:
    """It takes the backlog to start with a frame, as it does unless a large one was under way."""
    data, offset = b"".join(chunk or b"" for _, chunk in backlog), 0
    while offset + _FRAME_HEADER <= len(data):
        if data[offset + 3] == _DATA_FRAME:
            return True
        offset += _FRAME_HEADER + int.from_bytes(data[offset : offset + 3])
    return False
