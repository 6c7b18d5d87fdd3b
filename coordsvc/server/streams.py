"""The Session method: turns frames into events, and the core's sends into frames."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator
from typing import Any

import grpc

from coordsvc.core import Disconnected, Event, Link, Malformed, Received, Send, StreamClosed
from coordsvc.server.engine import Engine
from coordsvc_proto import coordinator_pb2, limits, wire
from coordsvc_proto.checks import Invalid
from coordsvc_proto.messages import ClientFrame, Detach, ServerFrame

Context = grpc.aio.ServicerContext[Any, Any]

_BATCH_BYTES = 1 << 20
_TURN_SECONDS = 0.005
# Their answers can be large, so each must be counted before the stream's next frame is read.
_READS = frozenset({"get_key", "list_keys", "get_status"})


class Streams:
    def __init__(self) -> None:
        self._open: dict[int, _Stream] = {}
        self._opened = 0

    def deliver(self, send: Send) -> None:
        recipients: dict[int, tuple[list[int], list[int]]] = {}
        for (stream_id, slot), call_id in send.to:
            slots, call_ids = recipients.setdefault(stream_id, ([], []))
            slots.append(slot)
            call_ids.append(call_id)
        body = wire.serialize(ServerFrame((), (), send.body))
        for stream_id, (slots, call_ids) in recipients.items():
            if (stream := self._open.get(stream_id)) is not None:
                header = coordinator_pb2.ServerFrame(slots=slots, call_ids=call_ids)
                stream.queue(header.SerializeToString(), body)

    async def serve(self, engine: Engine, batches: AsyncIterator[bytes], context: Context) -> None:
        self._opened += 1
        stream = self._open[self._opened] = _Stream(self._opened, engine, context)
        writer = asyncio.create_task(stream.write_for_ever())
        try:
            async for batch in batches:
                await stream.read(batch)
            await stream.finish()
        except Invalid as invalid:
            await stream.finish()
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(invalid))
        finally:
            writer.cancel()
            del self._open[stream.id]
            stream.disconnect()


class _Stream:
    def __init__(self, stream_id: int, engine: Engine, context: Context) -> None:
        self.id = stream_id
        self._engine = engine
        self._context = context
        self._frames: deque[tuple[bytes, bytes]] = deque()
        self._unsent_bytes = 0
        self._broken = False
        self._has_frames = asyncio.Event()
        self._sent = asyncio.Event()

    async def read(self, batch: bytes) -> None:
        turn_began = time.monotonic()
        for frame in wire.client_frames(batch):
            # A client that does not read is not read either, so its answers cannot pile up.
            await self._drain_to(limits.MAX_UNSENT_BYTES)
            if self._broken:
                return
            self._engine.submit(self._event(frame))
            if frame.call.WhichOneof("request") in _READS:
                await self._engine.flush()
            if time.monotonic() - turn_began > _TURN_SECONDS:
                await asyncio.sleep(0)  # One long batch must not hold up the other streams.
                turn_began = time.monotonic()

    async def finish(self) -> None:
        """The client has said its last, but may still be listening."""
        self.disconnect()
        await self._engine.flush()
        await self._drain_to(0)

    def disconnect(self) -> None:
        self._engine.submit(StreamClosed(self.id))

    def queue(self, header: bytes, body: bytes) -> None:
        if not self._broken:
            self._frames.append((header, body))
            self._unsent_bytes += len(header) + len(body)
            self._has_frames.set()

    async def write_for_ever(self) -> None:
        try:
            while True:
                await self._has_frames.wait()
                entries, size = [], 0
                while self._frames and size < _BATCH_BYTES:
                    header, body = self._frames.popleft()
                    entries.append(wire.batch_entry(header, body))
                    size += len(header) + len(body)
                if not self._frames:
                    self._has_frames.clear()
                await self._context.write(b"".join(entries))
                self._unsent_bytes -= size
                self._sent.set()
        except (grpc.aio.BaseError, asyncio.InvalidStateError):
            # The stream has ended. Its reader may be waiting for room, and not see that.
            self._broken = True
            self._frames.clear()
            self._sent.set()

    async def _drain_to(self, size: int) -> None:
        while self._unsent_bytes > size and not self._broken:
            self._sent.clear()
            await self._sent.wait()

    def _event(self, raw: coordinator_pb2.ClientFrame) -> Event:
        link = Link(self.id, raw.slot)
        try:
            body = wire.decode(ClientFrame, raw).body
        except Invalid as invalid:
            return Malformed(
                link, str(invalid), raw.call.id, tuple(raw.call.acks[: limits.MAX_OPEN_CALLS])
            )
        return Disconnected(link) if isinstance(body, Detach) else Received(link, body)
