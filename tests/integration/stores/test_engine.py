"""The order of storing and sending, with a store whose writes end when the test says so."""

import asyncio

import pytest

from coordsvc.core import Arrivals, Coordinator, Link, Received, StreamClosed, Tick, Timing
from coordsvc.server.engine import Engine, NotLeading
from coordsvc.server.web.metrics import Metrics
from coordsvc.store import Deposed, MemoryStore
from coordsvc_proto import admin
from coordsvc_proto.messages import Barrier, Hello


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


async def test_gathered_arrivals_share_an_event_and_keep_their_place(rig, monkeypatch):
    events, handle = [], Coordinator.handle
    monkeypatch.setattr(Coordinator, "handle", lambda *a: events.append(a[1]) or handle(*a))
    sync, other = Barrier(1, "sync"), Barrier(1, "other")
    for stream, request in [(1, sync), (2, sync), (2, sync), (3, other)]:
        rig.engine.gather(Arrivals(request, {stream: {0: (1, (), 0.0)}}))
    rig.engine.submit(StreamClosed(3))
    rig.engine.gather(Arrivals(sync, {4: {0: (1, (), 0.0)}}))
    await asyncio.sleep(0)
    seen = [list(e.calls) if isinstance(e, Arrivals) else e for e in events if e != Tick()]
    assert seen == [[1, 2], [2], [3], StreamClosed(3), [4]]
