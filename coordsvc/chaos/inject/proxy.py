"""A TCP proxy on loopback, whose connections can be cut, stalled or slowed."""

import asyncio
import socket
import struct
from collections import deque
from contextlib import suppress
from functools import partial
from typing import cast

from coordsvc.background import start_logged
from coordsvc_proto.net.address import Address

_FRAME_HEADER, _DATA_FRAME = 9, 0  # Of HTTP/2.
_MOST_HELD_BYTES = 4 << 20  # Beyond that the sender must wait, as for a full TCP window.
_MOST_TARGETS = 8  # A peer has a new port after each restart, and nobody returns to an old one.
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class Proxy:
    """What it holds back is delivered later, as TCP would resend it, unless it is cut first."""

    def __init__(self) -> None:
        self._servers: dict[Address, asyncio.Server] = {}
        self._binding = asyncio.Lock()
        self.refusing = self.holds_requests = self.holds_replies = False
        self.delay = 0.0
        self.connections = 0
        """How many it has accepted."""
        self.hindered = 0
        """How many connections it has cut, refused or left unanswered, and writes it has held."""
        self.ends: set[_End] = set()

    async def route_to(self, target: Address) -> Address:
        """The address that leads there through this proxy."""
        async with self._binding:
            if (server := self._servers.pop(target, None)) is None:
                loop = asyncio.get_running_loop()
                server = await loop.create_server(partial(_End, self, target), "127.0.0.1", 0)
            self._servers[target] = server
            if len(self._servers) > _MOST_TARGETS:
                self._servers.pop(next(iter(self._servers))).close()
        return Address(*server.sockets[0].getsockname())

    @property
    def holds_an_answer(self) -> bool:
        """Of gRPC's, and not just pings."""
        return any(not end.faces_caller and _has_data_frame(end.backlog) for end in self.ends)

    def cut(self) -> None:
        self.refusing = True
        self.drop_connections()

    def drop_connections(self) -> None:
        self.hindered += len(self.ends)
        for end in list(self.ends):
            end.reset()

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
        for server in self._servers.values():
            server.close()
        self.refusing = True
        self.drop_connections()

    def on_data(self, data: bytes, held: bool) -> None:
        self.hindered += bool(held or self.delay)


class _End(asyncio.Protocol):
    """One of the two sockets of a connection. It forwards what it reads to the other."""

    def __init__(self, proxy: Proxy, target: Address, other: "_End | None" = None) -> None:
        self.faces_caller = other is None
        self.backlog: deque[tuple[float, bytes | None]] = deque()
        """When each write is due. An empty one is the end of the data, and None of the socket."""
        self._held_bytes = 0
        self._proxy = proxy
        self._target = target
        self._other = other
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._dialling: asyncio.Task[None] | None = None
        self._is_full = self._has_passed_eof = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._proxy.ends.add(self)
        if self._other is None:
            self._proxy.connections += 1
            self._proxy.hindered += self._proxy.refusing or self._held
            self.reset() if self._proxy.refusing else self.forward()
        elif self._other in self._proxy.ends:
            self._other._other = self
            self._other.forward()
        else:
            self.reset()

    def data_received(self, data: bytes) -> None:
        self._proxy.on_data(data, self._held)
        self._queue(data)

    def eof_received(self) -> bool:
        self._queue(b"")
        return True  # The other direction stays open.

    def connection_lost(self, error: Exception | None) -> None:
        if self in self._proxy.ends:
            self._queue(None)
            self.resume_writing()

    def pause_writing(self) -> None:
        self._is_full = True

    def resume_writing(self) -> None:
        self._is_full = False
        if self._other is not None:
            self._other.forward()

    def reset(self) -> None:
        self._proxy.ends.discard(self)
        self.backlog.clear()
        if not self._transport.is_closing():
            with suppress(OSError):
                raw = self._transport.get_extra_info("socket")
                raw.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        self._transport.abort()
        if self._dialling is not None and self._other is None:
            self._dialling.cancel()

    def forward(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if self._other is None and self._dialling is None and not self._held:
            self._dialling = start_logged(self._dial())
        while self.backlog and self._other and not (self._held or self._other._is_full):
            due, data = self.backlog[0]
            if due > self._loop.time():
                self._timer = self._loop.call_at(due, self.forward)
                break
            self.backlog.popleft()
            self._held_bytes -= len(data or b"")
            self._pass_on(data, self._other)
        if not self._transport.is_closing():
            full = self._held_bytes > _MOST_HELD_BYTES
            self._transport.pause_reading() if full else self._transport.resume_reading()

    @property
    def _held(self) -> bool:
        return self._proxy.holds_requests if self.faces_caller else self._proxy.holds_replies

    def _queue(self, data: bytes | None) -> None:
        self.backlog.append((self._loop.time() + self._proxy.delay, data))
        self._held_bytes += len(data or b"")
        self.forward()

    def _pass_on(self, data: bytes | None, other: "_End") -> None:
        if data is None:
            self._proxy.ends.discard(self)
            other._transport.close()
        elif other._transport.is_closing():
            return
        elif data:
            other._transport.write(data)
        elif other._has_passed_eof:
            other._transport.close()
            self._transport.close()
        else:
            self._has_passed_eof = True
            with suppress(OSError):  # It has been reset, and is about to hear so.
                other._transport.write_eof()

    async def _dial(self) -> None:
        try:
            far_end = partial(_End, self._proxy, self._target, self)
            await self._loop.create_connection(far_end, *self._target)
        except OSError:
            self.reset()


def _has_data_frame(backlog: deque[tuple[float, bytes | None]]) -> bool:
    """It takes the backlog to start with a frame, as it does unless a large one was under way."""
    data, offset = b"".join(chunk or b"" for _, chunk in backlog), 0
    while offset + _FRAME_HEADER <= len(data):
        if data[offset + 3] == _DATA_FRAME:
            return True
        offset += _FRAME_HEADER + int.from_bytes(data[offset : offset + 3])
    return False
