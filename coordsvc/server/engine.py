"""Runs the core on an event loop: gives it the time, stores what it says, and then sends."""

import asyncio
import logging
import math
import secrets
from collections.abc import Callable

from coordsvc.core import Census, Coordinator, Effects, Event, Refused, Send, Tick, Timing
from coordsvc.core.records import Record
from coordsvc.server.metrics import Metrics
from coordsvc.store import Store
from coordsvc_proto import admin

_log = logging.getLogger("coordsvc.server")

_Reply = asyncio.Future[admin.Reply | Refused]


class Engine:
    def __init__(
        self,
        timing: Timing,
        store: Store,
        stored: dict[str, list[Record]],
        deliver: Callable[[Send], None],
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._core = Coordinator(timing, secrets.token_hex(8), self._loop.time(), stored)
        self.metrics = Metrics(self._census)
        self._store = store
        self._deliver = deliver
        self._unstored: list[tuple[Effects, _Reply | None]] = []
        self._work = asyncio.Event()
        self._flushed: list[asyncio.Future[None]] = []
        self._alarm: asyncio.TimerHandle | None = None
        self._alarm_at = math.inf
        self._crash: Exception | None = None
        self._stopped = False

    def submit(self, event: Event | admin.Command, reply: _Reply | None = None) -> None:
        if self._stopped:
            return
        try:
            effects = self._core.handle(event, self._loop.time())
        except Exception as error:
            # A half-applied event may have broken any guarantee, so the core must say no more.
            self._crash, self._stopped = error, True
            self._work.set()
            return
        if effects.writes or effects.sends or effects.log or effects.passages or reply is not None:
            self._unstored.append((effects, reply))
            self._work.set()
        if (deadline := self._core.next_deadline()) < self._alarm_at:
            self._set_alarm(deadline)

    async def ask(self, command: admin.Command) -> admin.Reply | Refused:
        reply: _Reply = self._loop.create_future()
        self.submit(command, reply)
        return await reply

    async def flush(self) -> None:
        """Waits until all that has been submitted is stored, and queued on its streams."""
        if self._unstored:
            self._flushed.append(flushed := self._loop.create_future())
            await flushed

    async def run(self) -> None:
        """Until cancelled. Everything that comes while one write is under way shares the next."""
        self.submit(Tick())
        try:
            while True:
                await self._work.wait()
                self._work.clear()
                if self._crash is not None:
                    raise self._crash
                batch, self._unstored = self._unstored, []
                flushed, self._flushed = self._flushed, []
                if writes := [write for effects, _ in batch for write in effects.writes]:
                    with self.metrics.store_writes.time():
                        await self._store.write(writes)
                for effects, reply in batch:
                    self._publish(effects, reply)
                for each in flushed:
                    if not each.done():
                        each.set_result(None)
        finally:
            self._stopped = True
            if self._alarm is not None:
                self._alarm.cancel()

    def _publish(self, effects: Effects, reply: _Reply | None) -> None:
        for send in effects.sends:
            self._deliver(send)
        if reply is not None and effects.reply is not None and not reply.done():
            reply.set_result(effects.reply)
        self.metrics.count(effects)
        for line in effects.log:
            level = logging.WARNING if line.warning else logging.INFO
            _log.log(level, "job %r: %s", line.job, line.text, extra={"line": line})

    def _census(self) -> Census:
        self.submit(Tick())
        return self._core.census()

    def _set_alarm(self, deadline: float) -> None:
        if self._alarm is not None:
            self._alarm.cancel()
        self._alarm_at = deadline
        # uvloop's clock counts whole milliseconds, and it takes no very long delays.
        delay = min(max(deadline - self._loop.time(), 0.001), 3600)
        self._alarm = self._loop.call_later(delay, self._ring)

    def _ring(self) -> None:
        self._alarm, self._alarm_at = None, math.inf
        self.submit(Tick())
