"""Keeps a relay connected to whichever of its addresses serves."""

import asyncio
import logging
import math
import random
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

import grpc

from coordsvc.background import alongside, in_executor
from coordsvc.core import Timing
from coordsvc.relay.trunk import Trunk, Unreachable
from coordsvc.server.health import Health
from coordsvc.server.server import DEFAULT_HEARTBEAT_TIMEOUT
from coordsvc_proto import wire
from coordsvc_proto.admin import Timeouts
from coordsvc_proto.checks import Invalid
from coordsvc_proto.net.address import Address
from coordsvc_proto.net.channel import local_host, open_with, try_resolve
from coordsvc_proto.net.credentials import Credentials
from coordsvc_proto.net.dialler import Dial, Dialler, Pause, Resolve
from coordsvc_proto.net.failover import FailoverWatch
from coordsvc_proto.net.tls_diagnosis import why_denied

_log = logging.getLogger("coordsvc.relay")

DEFAULT_TIMEOUTS = Timeouts(DEFAULT_HEARTBEAT_TIMEOUT, Timing().reconnect_grace)
_SHORTEST_CYCLE = 0.1  # Or it would spin if every stream were to fail as it opens.
# For the relay to reconnect. The rest is for its tasks, in case they have a way that still works.
_SHARE_OF_THE_GRACE = 0.5


class Uplink:
    def __init__(
        self,
        addresses: list[Address],
        credentials: Credentials,
        health: Health,
        on_timeouts: Callable[[Timeouts], Awaitable[None]],
    ) -> None:
        """`on_timeouts` is awaited before each new stream is put to use."""
        self.denial: str | None = None
        """Why access was refused, in the latest round of attempts."""
        self.tried = asyncio.Event()
        """It has connected, or has failed at every address."""
        self._dialler = Dialler(addresses, None, random.random)
        self._credentials = credentials
        self._health = health
        self._on_timeouts = on_timeouts
        self._loop = asyncio.get_running_loop()
        self._failover = FailoverWatch(addresses, credentials, self._redirect_from_a_thread)
        self._trunk: Trunk | None = None
        self._news = asyncio.Event()
        self._step: asyncio.Task[None] | None = None
        self._warned_of_denial: bool | None = None
        """None until this outage has been logged."""
        self._next_cycle = -math.inf
        self._last_chance = -math.inf

    async def trunk(self, patience: float) -> Trunk:
        """Gives up just after a failed attempt, when a caller should fare no better itself.

        The fault may be ours alone, so it also gives up once within the callers' grace.
        """
        began = time.monotonic()
        left = self._last_chance - began
        with suppress(TimeoutError):
            async with asyncio.timeout(left if 0 < left < patience else None):
                while self._trunk is None:
                    await self._news.wait()
                    if self.denial is not None or time.monotonic() - began >= patience:
                        break
        if self._trunk is not None:
            return self._trunk
        if self.denial is not None:
            raise Unreachable(grpc.StatusCode.PERMISSION_DENIED, f"to the relay, {self.denial}")
        where, failure = self._dialler.where, self._dialler.failure
        details = f"the relay reaches no coordinator at {where}: {failure}"
        raise Unreachable(grpc.StatusCode.UNAVAILABLE, details[:600])

    async def run(self) -> None:
        """Until cancelled."""
        try:
            async with alongside() as background:
                while True:
                    # A task of its own, so that a redirect can cancel it.
                    self._step = background.start(self._take_step())
                    await asyncio.wait([self._step])
        finally:
            self._failover.close()

    async def _take_step(self) -> None:
        if (rest := self._next_cycle - time.monotonic()) > 0:
            self._next_cycle = -math.inf
            await asyncio.sleep(rest)
        match step := self._dialler.next_step(time.monotonic()):
            case Resolve(named):
                self._dialler.resolved(await in_executor(partial(try_resolve, named)))
            case Dial():
                await self._dial(step)
            case Pause(seconds):
                await self._pause(seconds)

    async def _pause(self, seconds: float) -> None:
        self._announce()
        if self._warned_of_denial != bool(self.denial):
            self._warned_of_denial = bool(self.denial)
            why = self.denial or self._dialler.failure
            _log.warning("waiting for a coordinator at %s (%s)", self._dialler.where, why)
        try:
            await asyncio.sleep(seconds)
        finally:
            self.denial = None

    async def _dial(self, dial: Dial) -> None:
        named, numeric, tls = dial.named, dial.numeric, self._credentials.tls
        async with open_with(grpc.aio, named, numeric, tls) as channel:
            try:
                timeouts = await self._greet(channel, dial.timeout)
            except grpc.aio.AioRpcError as error:
                self._dialler.ended(details := str(error.details()))
                diagnose = partial(why_denied, reached_before=self._dialler.has_connected)
                if why := await in_executor(partial(diagnose, numeric, tls, error.code(), details)):
                    self.denial = f"{named} {why}"
            except Invalid:
                self._dialler.ended(f"{named} is no coordinator; check --address")
            else:
                trunk = Trunk(channel, self._credentials, timeouts, local_host(numeric) or "")
                await self._carry(trunk, named, numeric)
                return
        self._failover.on_failed_attempt()

    async def _greet(self, channel: grpc.aio.Channel, timeout: float) -> Timeouts:
        async def call(name: str) -> Any:
            method: Any = channel.unary_unary(f"/{wire.SERVICE}/{name}")
            return await method(b"", timeout=timeout, metadata=self._credentials.metadata)

        try:
            return wire.parse(Timeouts, await call("GetTimeouts"))
        except grpc.aio.AioRpcError as error:
            if error.code() is not grpc.StatusCode.UNIMPLEMENTED:
                raise
        await call("ListJobs")  # It is from before revision 3, if it is a coordinator and leads.
        return DEFAULT_TIMEOUTS

    async def _carry(self, trunk: Trunk, named: Address, numeric: Address) -> None:
        await self._on_timeouts(trunk.timeouts)
        if trunk.timeouts.relayed:
            self._failover.on_relay(named, numeric, trunk.timeouts.heartbeat_timeout)
        else:
            self._failover.on_coordinator(named)
        self._dialler.connected()
        self._warned_of_denial, self._next_cycle = None, time.monotonic() + _SHORTEST_CYCLE
        self._trunk, self.denial = trunk, None
        self._health.set(serving=True)
        self._announce()
        _log.info("relaying to %s", named)
        try:
            self._dialler.ended(await trunk.run())
            _log.warning("lost the stream to %s (%s)", named, self._dialler.failure)
        finally:
            self._trunk = None
            grace = trunk.timeouts.reconnect_grace
            self._last_chance = time.monotonic() + grace * _SHARE_OF_THE_GRACE
            self._health.set(serving=False)

    def _announce(self) -> None:
        self.tried.set()
        self._news.set()
        self._news = asyncio.Event()

    def _redirect_from_a_thread(self, named: Address) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._redirect, named)

    def _redirect(self, named: Address) -> None:
        if self._dialler.redirect(named) and self._step is not None:
            self._step.cancel()
