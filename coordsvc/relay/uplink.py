"""Keeps a relay connected to whichever of its addresses serves."""

import asyncio
import logging
import math
import random
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import grpc

from coordsvc.core import Timing
from coordsvc.relay.trunk import Trunk, Unreachable
from coordsvc.server.background import stop
from coordsvc.server.health import Health
from coordsvc.server.server import DEFAULT_HEARTBEAT_TIMEOUT
from coordsvc_proto import wire
from coordsvc_proto.admin import Timeouts
from coordsvc_proto.checks import Invalid
from coordsvc_proto.net.address import Address, starting_with
from coordsvc_proto.net.backoff import Outage
from coordsvc_proto.net.channel import local_host, open_with, resolve
from coordsvc_proto.net.credentials import Credentials
from coordsvc_proto.net.failover import Lookout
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
        self._addresses = addresses
        self._credentials = credentials
        self._health = health
        self._on_timeouts = on_timeouts
        self._loop = asyncio.get_running_loop()
        self._lookout = Lookout(addresses, credentials, self._move_from_a_thread)
        self._trunk: Trunk | None = None
        self._news = asyncio.Event()
        self._attempt: tuple[Address, asyncio.Task[None]] | None = None
        self._destination: Address | None = None
        self._look_up = asyncio.Event()
        self._connections = 0
        self._failure = "not tried yet"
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
        details = f"the relay reaches no coordinator at {self._where}: {self._failure}"
        raise Unreachable(grpc.StatusCode.UNAVAILABLE, details[:600])

    async def run(self) -> None:
        """Until cancelled."""
        try:
            while True:
                not_before = time.monotonic() + _SHORTEST_CYCLE
                await self._ride_out_one_outage()
                await asyncio.sleep(max(not_before - time.monotonic(), 0))
        finally:
            self._lookout.close()

    @property
    def _where(self) -> str:
        return ",".join(map(str, self._addresses))

    async def _ride_out_one_outage(self) -> None:
        outage, warned = Outage(time.monotonic(), None, random.random), None
        while not await self._try_each_address(outage):
            self._announce()
            if warned != (warned := bool(self.denial)):
                why = self.denial or self._failure
                _log.warning("waiting for a coordinator at %s (%s)", self._where, why)
            with suppress(TimeoutError):
                async with asyncio.timeout(outage.delay_after_failure(time.monotonic())):
                    await self._look_up.wait()

    async def _try_each_address(self, outage: Outage) -> bool:
        """Says whether a connection has been made, and lost again."""
        if self._destination is not None:
            self._addresses = starting_with(self._destination, self._addresses)
        self._destination = self.denial = None
        self._look_up.clear()
        before = self._connections
        for named in self._addresses:
            if self._destination not in (None, named):
                continue
            attempt = asyncio.create_task(self._try(named, outage))
            self._attempt = (named, attempt)
            try:
                await asyncio.wait([attempt])
            finally:
                await stop(attempt)
            if self._connections > before:
                self._addresses = starting_with(named, self._addresses)
                return True
            self._lookout.on_failed_attempt()
        return False

    async def _try(self, named: Address, outage: Outage) -> None:
        try:
            candidates = await asyncio.to_thread(resolve, named)
        except OSError as error:
            self._failure = f"cannot resolve {named.host}: {error}"
            return
        tls = self._credentials.tls
        for numeric in candidates:
            async with open_with(grpc.aio, named, numeric, tls) as channel:
                try:
                    timeouts = await self._greet(channel, outage.attempt_timeout(time.monotonic()))
                except grpc.aio.AioRpcError as error:
                    self._failure = details = str(error.details())
                    reached = self._connections > 0
                    if why := await asyncio.to_thread(
                        why_denied, numeric, tls, error.code(), details, reached_before=reached
                    ):
                        self.denial = f"{named} {why}"
                except Invalid:
                    self._failure = f"{named} is no coordinator; check --address"
                else:
                    host = local_host(numeric) or ""
                    trunk = Trunk(channel, self._credentials, timeouts, host)
                    await self._carry(trunk, named, numeric)
                    return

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
            self._lookout.on_relay(named, numeric, trunk.timeouts.heartbeat_timeout)
        else:
            self._lookout.on_coordinator(named)
        self._connections += 1
        self._trunk, self.denial = trunk, None
        self._health.set(serving=True)
        self._announce()
        _log.info("relaying to %s", named)
        try:
            self._failure = await trunk.run()
            _log.warning("lost the stream to %s (%s)", named, self._failure)
        finally:
            self._trunk = None
            grace = trunk.timeouts.reconnect_grace
            self._last_chance = time.monotonic() + grace * _SHARE_OF_THE_GRACE
            self._health.set(serving=False)

    def _announce(self) -> None:
        self.tried.set()
        self._news.set()
        self._news = asyncio.Event()

    def _move_from_a_thread(self, named: Address) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._move_to, named)

    def _move_to(self, named: Address) -> None:
        if self._attempt is not None and self._attempt[0] != named:
            self._attempt[1].cancel()
        if self._trunk is None or (self._attempt is not None and self._attempt[0] != named):
            self._destination = named
            self._look_up.set()
