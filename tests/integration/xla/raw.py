"""A client that sends each of JAX's calls as it is told, also those that Python cannot reach."""

import asyncio
import secrets

import grpc
import pytest

from coordsvc.server.xla.service import SERVICE
from coordsvc_proto import xla_pb2 as pb
from tests.integration.xla.stock import FOR_EVER


class Raw:
    def __init__(self, channel, task_id):
        self.channel = channel
        self.task_id = task_id
        self.caller = pb.Incarnations(task_incarnation=secrets.randbits(64))

    def call(self, method, deadline=None, **fields):
        kind = getattr(pb, f"{method}Request")
        known = {
            "incarnations": self.caller,
            "incarnation": self.caller.task_incarnation,
            "source_task_id": self.task_id,
            "requesting_task_id": self.task_id,
        }
        fields |= {name: known[name] for name in known.keys() & kind.DESCRIPTOR.fields_by_name}
        coding = (kind.SerializeToString, getattr(pb, f"{method}Response").FromString)
        stub = self.channel.unary_unary(f"/{SERVICE}/{method}", *coding)
        return stub(kind(**fields), timeout=deadline)

    async def register(self):
        self.caller.service_incarnation = (await self.call("RegisterTask")).service_incarnation

    async def join(self):
        await self.register()
        self.poll = self.call("PollForError")
        await self.call("Heartbeat")
        return self

    def barrier(self, name, timeout=FOR_EVER, **fields):
        return self.call("Barrier", barrier_id=name, barrier_timeout_in_ms=timeout, **fields)

    def set(self, key, value):
        return self.call("InsertKeyValue", kv=pb.KeyValueEntry(key=key, value=value))

    async def alive(self):
        return list((await self.call("GetAliveTasks")).alive_task_ids)

    async def watch_until(self, task_id, state):
        version = -1
        while True:
            news = await self.call("WatchTasks", version_number=version)
            assert news.version_number > version
            version = news.version_number
            (info,) = (each for each in news.task_state if each.task_id == task_id)
            if info.state == state:
                return info


async def all_pass(clients, name, **fields):
    return await asyncio.gather(*(each.barrier(name, **fields) for each in clients))


async def failure(call):
    """As jaxlib words it."""
    with pytest.raises(grpc.aio.AioRpcError) as caught:
        await call
    return f"{caught.value.code().name}: {caught.value.details()}"
