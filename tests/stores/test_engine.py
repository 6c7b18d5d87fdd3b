"""The order of storing and sending, with a store whose writes end when the test says so."""

import asyncio

import pytest

from coordsvc.core import Link, Received, Timing
from coordsvc.server.engine import Engine, NotLeading
from coordsvc.server.metrics import Metrics
from coordsvc.store import Deposed, MemoryStore
from coordsvc_proto import admin
from coordsvc_proto.messages import Hello


class Rig(MemoryStore):
    def __init__(self):
        super().__init__()
        self.begun, self.outcomes, self.sent = asyncio.Queue(), asyncio.Queue(), []
        self.engine = Engine(Timing(), self, {}, self.sent.append, Metrics(lambda: None))
        self.running = asyncio.create_task(self.engine.run())

    def hello(self, job):
        hello = Hello(job, 0, bytes(16), num_tasks=1)
        self.engine.submit(Received(Link(0, ord(job)), hello))

    async def write(self, writes):
        self.begun.put_nowait({each.job for each in writes})
        if error := await self.outcomes.get():
            raise error

    async def confirm(self):
        await self.write([])


@pytest.fixture
async def rig():
    rig = Rig()
    yield rig
    rig.running.cancel()


async def test_a_flush_waits_for_the_write_under_way(rig):
    rig.hello("a")
    await rig.begun.get()
    assert rig.sent == []
    rig.outcomes.put_nowait(None)
    await rig.engine.flush()
    assert len(rig.sent) == 1


async def test_jobs_share_the_next_write(rig):
    rig.hello("a")
    assert await rig.begun.get() == {"a"}
    rig.hello("b")
    rig.hello("c")
    rig.outcomes.put_nowait(None)
    assert await rig.begun.get() == {"b", "c"}
    assert len(rig.sent) == 1


@pytest.mark.parametrize("writes", [True, False])
async def test_a_deposed_leader_says_nothing_even_if_it_has_nothing_to_write(rig, writes):
    if writes:
        rig.hello("a")
    rig.outcomes.put_nowait(Deposed())
    with pytest.raises(NotLeading):
        await rig.engine.ask(admin.ListJobsRequest())
    with pytest.raises(Deposed):
        await rig.running
    assert rig.sent == []
