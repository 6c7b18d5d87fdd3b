"""The frames that wait for one stream, and the task that writes them."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from functools import cached_property
from typing import Protocol

import grpc

from coordsvc.server.budget import Budget
from coordsvc_proto import wire
from coordsvc_proto.messages import KeyValues, Released, RoundStarted, ServerBody, ServerFrame

_BATCH_BYTES = 1 << 20
# An open stream costs about as much anyway.
_LARGE_BYTES = 32 << 10


class Bytes(Protocol):
    """A frame without its header."""

    @property
    def size(self) -> int: ...

    @property
    def data(self) -> bytes: ...


class Body:
    """Shared by all the streams that it goes to, and serialized once.

    A large one is serialized only when it is first written. Until then it shares its values with
    the core, however many clients have asked for the same value.
    """

    def __init__(self, value: ServerBody) -> None:
        self._value = value
        bulk = _bulk_bytes(value)
        self.size = bulk if bulk >= _LARGE_BYTES else len(self.data)

    @cached_property
    def data(self) -> bytes:
        return wire.serialize(ServerFrame((), (), self._value))


class Outbox:
    def __init__(self, write: Callable[[bytes], Awaitable[None]], budget: Budget) -> None:
        self.broken = False
        self._write = write
        self._budget = budget
        self._frames: deque[tuple[bytes, Bytes]] = deque()
        self.unsent_bytes = 0
        self._has_frames = asyncio.Event()
        self._sent = asyncio.Event()

    def queue(self, header: bytes, body: Bytes) -> None:
        if not self.broken:
            self._frames.append((header, body))
            self.unsent_bytes += len(header) + body.size
            self._has_frames.set()

    async def drain_to(self, size: int) -> None:
        while self.unsent_bytes > size and not self.broken:
            self._sent.clear()
            await self._sent.wait()

    async def write_for_ever(self) -> None:
        try:
            while True:
                await self._has_frames.wait()
                large = self._frames[0][1].size >= _LARGE_BYTES
                size = await (self._write_large() if large else self._write_small())
                self.unsent_bytes -= size
                self._sent.set()
                if not self._frames:
                    self._has_frames.clear()
        except (grpc.aio.BaseError, asyncio.InvalidStateError):
            # The stream has ended. Its reader may be waiting for room, and not see that.
            self.broken = True
            self._frames.clear()
            self._sent.set()

    async def _write_large(self) -> int:
        header, body = self._frames.popleft()
        # Each stream needs its own copy of the body, and gRPC makes another.
        async with self._budget.hold(body.size):
            await self._write(wire.batch_entry(header, body.data))
        return len(header) + body.size

    async def _write_small(self) -> int:
        entries, size = [], 0
        while self._frames and size < _BATCH_BYTES and self._frames[0][1].size < _LARGE_BYTES:
            header, body = self._frames.popleft()
            entries.append(wire.batch_entry(header, body.data))
            size += len(header) + body.size
        await self._write(b"".join(entries))
        return size


def _bulk_bytes(value: ServerBody) -> int:
    """Roughly the size of what clients have put in it."""
    match value:
        case Released():
            return sum(map(len, value.payloads.values()))
        case RoundStarted():
            return sum(map(len, value.metadata.values()))
        case KeyValues():
            return sum(map(len, value.items)) + sum(map(len, value.items.values()))
    return 0
