"""One stream to the coordinator, and the switchboard that lasts as long as it does."""

import asyncio
import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import grpc

from coordsvc.background import alongside
from coordsvc.relay.batch import FULL_BYTES
from coordsvc.relay.switchboard import Switchboard
from coordsvc_proto import wire
from coordsvc_proto.admin import Timeouts
from coordsvc_proto.messages import Relayed
from coordsvc_proto.net.credentials import Credentials


class Unreachable(Exception):
    """The coordinator cannot be reached. The arguments are the status for the relay's callers."""


class Trunk:
    def __init__(
        self, channel: grpc.aio.Channel, credentials: Credentials, timeouts: Timeouts, host: str
    ) -> None:
        self.timeouts = timeouts
        encrypted = credentials.tls is not None
        self.switchboard = Switchboard(Relayed(host, encrypted, timeouts.heartbeat_timeout))
        self._channel = channel
        self._metadata = credentials.metadata
        self._loop = asyncio.get_running_loop()
        self._due = asyncio.Event()
        self._taken = asyncio.Event()
        self._alarm: asyncio.TimerHandle | None = None
        self._alarm_at = math.inf
        self._users: set[asyncio.Timeout] = set()
        self._ended = False

    async def run(self) -> str:
        """Until the stream ends. Says why it did."""
        method: Any = self._channel.stream_stream(f"/{wire.SERVICE}/Session")
        call = method(metadata=self._metadata)
        try:
            async with alongside(self._write_for_ever(call)):
                # It never waits for a line, or one task could keep the others from their answers.
                async for batch in call:
                    for frame in wire.server_frames(batch):
                        self.switchboard.from_above(frame)
                    self.send_when_due()
        except grpc.aio.AioRpcError as failure:
            return str(failure.details())
        finally:
            call.cancel()
            self._ended = True
            while self._users:
                self._users.pop().reschedule(0)
        return "the stream ended"

    @asynccontextmanager
    async def in_use(self) -> AsyncIterator[None]:
        """Cuts its block short with `Unreachable` when the stream ends."""
        try:
            async with asyncio.timeout(0 if self._ended else None) as deadline:
                self._users.add(deadline)
                try:
                    yield
                finally:
                    self._users.discard(deadline)
        except TimeoutError:
            details = "the relay has lost its stream to the coordinator"
            raise Unreachable(grpc.StatusCode.UNAVAILABLE, details) from None

    def send_when_due(self) -> None:
        """Must follow whatever adds to the batch."""
        if (due_at := self.switchboard.batch.due_at) >= self._alarm_at:
            return
        self._clear_alarm()
        self._alarm_at = due_at
        if (delay := due_at - time.monotonic()) > 0:
            self._alarm = self._loop.call_later(delay, self._due.set)
        else:
            self._due.set()

    async def await_room(self) -> None:
        while self.switchboard.batch.size >= FULL_BYTES:
            self.send_when_due()
            self._taken.clear()
            await self._taken.wait()

    async def fence(self) -> None:
        """Waits until the coordinator has dealt with every frame so far."""
        returned = asyncio.Event()
        self.switchboard.fence(returned.set)
        self.send_when_due()
        await returned.wait()

    async def ask(self, method: str, request: bytes, timeout: float | None) -> bytes:
        """An operator's call. It overtakes no frame: an exit would undo a Leave."""
        await self.fence()
        call: Any = self._channel.unary_unary(f"/{wire.SERVICE}/{method}")
        reply: bytes = await call(request, timeout=timeout, metadata=self._metadata)
        return reply

    async def _write_for_ever(self, call: Any) -> None:
        with suppress(grpc.aio.BaseError, asyncio.InvalidStateError):  # The reader is told why.
            while True:
                await self._due.wait()
                self._due.clear()
                self._clear_alarm()
                message = self.switchboard.take()
                self._taken.set()
                self.send_when_due()
                await call.write(message)

    def _clear_alarm(self) -> None:
        if self._alarm is not None:
            self._alarm.cancel()
        self._alarm, self._alarm_at = None, math.inf
