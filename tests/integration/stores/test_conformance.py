"""What every store must do."""

import asyncio
import random
from contextlib import asynccontextmanager
from typing import get_args

import pytest

import coordsvc_client
from benchmarks.sockets import lasting_address
from coordsvc.core import Coordinator, Link, Received, Timing, Write
from coordsvc.core.persistence.records import Record
from coordsvc.server import Server
from coordsvc.store import MemoryStore, parse_store
from coordsvc_proto import admin, limits
from coordsvc_proto import messages as m
from coordsvc_proto.net.address import parse_address
from tests.integration.stores import samples
from tests.integration.stores.samples import contents, contents_after, put
from tests.simulation.run import Run


class Place:
    """Where one coordinator after another opens a store."""

    def __init__(self, new_store):
        self.new_store = new_store

    @asynccontextmanager
    async def open(self):
        store = self.new_store()
        try:
            self.loaded = await store.load()
            yield store
        finally:
            await store.close()

    async def write(self, *batches):
        async with self.open() as store:
            for batch in batches:
                await store.write(batch)

    async def read(self):
        async with self.open():
            return contents(self.loaded)


@pytest.fixture(params=["memory", "sqlite", "etcd"])
def place(request, path):
    if request.param == "memory":
        only = MemoryStore()
        return Place(lambda: only)
    spec = f"sqlite:{path}" if request.param == "sqlite" else request.getfixturevalue("etcd").spec
    return Place(lambda: parse_store(spec))


async def test_a_new_store_is_empty_and_its_own(place):
    async with place.open() as store:
        await store.confirm()
    assert place.loaded == await place.read() == {}


async def test_every_kind_of_record_comes_back_as_it_was(place):
    assert set(map(type, samples.RECORDS.values())) == set(get_args(Record))
    writes = [*samples.WRITES, *samples.ADDED_WRITES]
    await place.write(writes)
    assert await place.read() == contents_after(writes)


@pytest.mark.parametrize("together", [True, False])
async def test_writes_take_effect_in_order(place, together):
    await place.write([put("job", "old"), put("reused", "old"), put("gone", "old")])
    writes = [
        put("job", "replaced", b"first"),
        put("job", "replaced", b"second"),
        put("job", "erased"),
        Write("job", ("key", "erased"), None),
        Write("job", ("key", "old"), None),
        put("job", "old", b"again"),
        Write("job", ("key", "never set"), None),
        put("reused", "before"),
        Write("reused", None, None),
        put("reused", "after"),
        Write("gone", None, None),
        Write("never made", None, None),
    ]
    await place.write(*([writes] if together else [[each] for each in writes]))
    assert await place.read() == contents_after([writes[1], writes[5], writes[9]])


async def test_forgetting_a_job_spares_those_with_similar_names(place):
    others = [put(name, "é") for name in ("A", "a,", 'a",', "a/", "a\x00", "aa", "a\\", "á", "%")]
    await place.write([put("a", "\U0010ffff"), put("a", "\x7f"), *others], [Write("a", None, None)])
    assert await place.read() == contents_after(others)


async def test_the_largest_value(place):
    value = random.Random(0).randbytes(limits.MAX_VALUE_BYTES)
    await place.write([put("job", "large", value)])
    async with place.open():
        assert [each.value == value for each in place.loaded["job"]] == [True]


@pytest.mark.slow
async def test_a_job_of_ten_thousand_tasks_in_one_write(place):
    core, writes, tasks = Coordinator(Timing(), "first", 0, {}), [], 10_000
    for id_ in range(tasks):
        hello = m.Hello("job", id_, id_.to_bytes(16), num_tasks=tasks, metadata=bytes(200))
        for message in (hello, m.Call(1, m.BeginLoop())):
            writes += core.handle(Received(Link(0, id_), message), 0).writes
    await place.write(writes)
    async with place.open():
        restored = Coordinator(Timing(), "second", 0, place.loaded)
    status = restored.handle(admin.GetJobRequest("job"), 0).reply
    assert (status.round, status.synced) == (1, tasks)


@pytest.fixture(scope="module")
def simulated_writes():
    """Of jobs under random faults, each with its own name, and none deleted."""
    writes = []
    for seed in range(20):
        run = Run(seed)
        store = run.cluster.store

        def record(batch, job=f"seed {seed}", write=store.write):
            writes.extend(each._replace(job=job) for each in batch if each.key)
            return write(batch)

        store.write = record
        run.play(sample_memory_every=10_000)
    return writes


async def test_it_holds_what_memory_does_through_simulated_jobs(place, simulated_writes):
    model, chance, rest = MemoryStore(), random.Random(0), simulated_writes
    while rest:
        batches = []
        for _ in range(20):
            size = chance.randint(1, 100)
            batch, rest = rest[:size], rest[size:]
            batches += [batch] if batch else []
            await model.write(batch)
        await place.write(*batches)
        assert await place.read() == contents(await model.load())


def test_the_core_names_its_records_as_saved_stores_do(simulated_writes):
    def shapes(writes):
        return {(key[0], *map(type, key), type(record)) for _, key, record in writes if record}

    assert shapes(simulated_writes) <= shapes(samples.WRITES)


async def test_groups_outlive_their_server(place):
    address = lasting_address()

    def server():
        return Server(parse_address(address, ""), Timing(), store=place.new_store())

    def connect(task_id, group_size=2):
        sizes = {"num_tasks": 2, "group_size": group_size}
        return coordsvc_client.connect(address, job="job", task_id=task_id, **sizes)

    first = await server().__aenter__()
    async with connect(0) as one, connect(1) as mate:
        await asyncio.gather(one.begin_loop(), mate.begin_loop())
        await first.__aexit__()
        second = await server().__aenter__()
        await one.drop_out()
        with pytest.raises(coordsvc_client.Unsynced, match="task 0 of its group"):
            await mate.barrier("sync")
        with pytest.raises(coordsvc_client.InvalidRequest, match="'job' has group_size = 2"):
            await connect(0, group_size=1).__aenter__()
    await second.__aexit__()


async def test_clients_carry_on_with_the_next_server(place):
    address = lasting_address()

    def server():
        return Server(parse_address(address, ""), Timing(), store=place.new_store())

    def connect(task_id):
        return coordsvc_client.connect(address, job="job", task_id=task_id, num_tasks=2)

    first = await server().__aenter__()
    async with connect(0) as early, connect(1) as late:
        await asyncio.gather(early.begin_loop(step=3), late.begin_loop(step=3))
        await early.kv.set("key", b"value")
        waiting = asyncio.ensure_future(early.barrier("sync", payload=b"early"))
        while (await late.status()).tasks[0].waiting_at != "sync":
            pass
        await first.__aexit__()
        second = await server().__aenter__()
        released = await late.barrier("sync")
        assert (released.members, released.payloads) == ((0, 1), {0: b"early"})
        assert await waiting == released
        assert await late.kv.get("key") == b"value"
    await second.__aexit__()
