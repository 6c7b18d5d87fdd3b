"""Connects this worker with the members of a round, and gets a joiner its state."""

import os
from contextlib import suppress
from functools import partial
from typing import Any

from coordsvc_client import CoordinationError, KeyExists
from coordsvc_client.jax._arrays.snapshot import Snapshot
from coordsvc_client.jax._data_parallel.group import Group, next_member
from coordsvc_client.jax._data_parallel.votes import Meetings, Said
from coordsvc_client.jax._data_parallel.watch import Watches
from coordsvc_client.jax._errors import StepAborted
from coordsvc_client.jax._executor import Runtime, resolved
from coordsvc_client.jax._mesh.port import DataPort, Endpoint
from coordsvc_client.jax._tracing import tracer_of

_SECRET_KEY = "coordsvc.jax/secret"
_FAILED_JOINS = 5


class JoinFailed(Exception):
    """This worker must drop out. If it stayed, it would count as a source in the next round."""


class Peers:
    def __init__(self, client: Any, meetings: Meetings, runtime: Runtime) -> None:
        self.group: Group | None = None
        self._client = client
        self.tracer = tracer_of(client)
        self._meetings = meetings
        self._runtime = runtime
        self._watches = Watches(runtime)
        self._port: DataPort | None = None
        self._failed_joins = 0

    async def listen(self, host: str) -> None:
        with suppress(KeyExists):
            await resolved(self._client.kv.set(_SECRET_KEY, os.urandom(32)))
        secret = await resolved(self._client.kv.get(_SECRET_KEY))
        self._port = DataPort(host, self._client.task_id, secret, encrypted=self._client.encrypted)
        self._port.tracer = self.tracer

    async def greet(self, rnd: Any, said: Said, timeout: float) -> dict[int, Said]:
        """Starts a new group, and returns what each member said, its address included."""
        assert self._port is not None
        self.disband()
        self.group = Group(self._port, rnd, self._watches.of(rnd), timeout)
        said = {**said, "address": self._port.endpoint[1:]}
        return (await self._meetings.meet("exchange_addresses", said, timeout))[1]

    async def connect(
        self, rnd: Any, cards: dict[int, Said], held: Snapshot, timeout: float
    ) -> tuple[Snapshot, str | None]:
        """Returns the round's state, and why its ring is broken, if it is."""
        assert self.group is not None
        peers = {id_: Endpoint(id_, *card["address"]) for id_, card in cards.items()}
        broken = await self._connect_ring(self.group, rnd, peers, timeout)
        if self._client.task_id not in rnd.sources:
            try:
                held = await self._runtime.offload(partial(self.group.copy_state, peers, held))
            except StepAborted as error:
                if peers.keys().isdisjoint(rnd.sources):
                    raise JoinFailed from None
                raise self._failure_to_join(str(error)) from None
        self._failed_joins = 0
        self.group.offer(held)
        return held, broken

    def end_round(self) -> None:
        if self.group is not None:
            self.group.end_round()

    def disband(self) -> None:
        group, self.group = self.group, None
        if group is not None:
            group.end_round()
            # Not from here: a call or a sum that has been given up may still be using its sockets.
            self._runtime.defer(group.ring.close)

    def close(self) -> None:
        self.disband()
        if self._port is not None:
            self._port.close()

    async def _connect_ring(
        self, group: Group, rnd: Any, peers: dict[int, Endpoint], timeout: float
    ) -> str | None:
        assert self._port is not None
        if absent := set(rnd.members) - peers.keys():
            return f"task {min(absent)} has dropped out"
        said = {}
        try:
            await self._runtime.offload(partial(group.dial_next, peers))
        except StepAborted as error:
            said["problem"] = f"task {self._client.task_id} could not call the next: {error}"
        # Or a member whose neighbour could not call it would wait for that call in vain.
        release, heard = await self._meetings.meet("connect_ring", said, timeout)
        self._port.await_admissions()
        if release.departed:
            return f"task {release.departed[0]} has dropped out"
        problems = {caller: each["problem"] for caller, each in heard.items() if each}
        for caller, problem in problems.items():
            # The joiner gives way, or one machine behind a firewall would end a healthy job.
            called = next_member(rnd, caller)
            blamed = caller if called in rnd.sources else called
            if blamed == self._client.task_id and blamed not in rnd.sources:
                raise self._failure_to_join(problem)
        return next(iter(problems.values()), None)

    def _failure_to_join(self, cause: str) -> Exception:
        self._failed_joins += 1
        if self._failed_joins < _FAILED_JOINS:
            return JoinFailed()
        return CoordinationError(
            f"this worker has failed {_FAILED_JOINS} times in a row to join the others ({cause}); "
            "check that workers can reach each other's data_host"
        )
