"""The job's secret and its workers' addresses, which are keys that any task can read."""

import json
import os
from contextlib import suppress

from coordsvc_client import Client, KeyExists
from coordsvc_client.jax._mesh.port import Endpoint

_SECRET_KEY = "coordsvc.jax/secret"
_ADDRESS_KEY = "coordsvc.jax/address/{}"


class Directory:
    """A worker reads only the addresses that it dials, so a join costs a few calls in any job."""

    def __init__(self, client: Client) -> None:
        self._keys = client.kv
        self._known: dict[int, Endpoint] = {}

    async def secret(self) -> bytes:
        with suppress(KeyExists):
            await self._keys.set(_SECRET_KEY, os.urandom(32))
        return await self._keys.get(_SECRET_KEY)

    async def publish(self, own: Endpoint) -> None:
        """Before the task's first `begin_loop`, so that every member has an entry."""
        text = json.dumps(own[1:]).encode()
        await self._keys.set(_ADDRESS_KEY.format(own.task_id), text, overwrite=True)

    async def find(self, task_id: int) -> Endpoint:
        if task_id not in self._known:
            text = await self._keys.get(_ADDRESS_KEY.format(task_id))
            self.note(Endpoint(task_id, *json.loads(text)))
        return self._known[task_id]

    def note(self, endpoint: Endpoint) -> None:
        self._known[endpoint.task_id] = endpoint

    def forget(self) -> None:
        """For a task that has been out of the rounds, and may have missed restarts."""
        self._known.clear()
