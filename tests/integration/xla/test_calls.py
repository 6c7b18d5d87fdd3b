"""Each of JAX's calls over a real socket, to a coordinator in this process."""

import asyncio
from contextlib import AsyncExitStack

import grpc
import pytest

from coordsvc.admin_client import ask
from coordsvc.core import Timing
from coordsvc.core.barriers.roll_calls import RollCalls
from coordsvc.server import Server
from coordsvc.server.access.guard import OPEN, Access
from coordsvc.server.xla import JaxSettings
from coordsvc.server.xla.service import SERVICE
from coordsvc.store import Deposed, MemoryStore
from coordsvc_proto import admin, limits
from coordsvc_proto import xla_pb2 as pb
from coordsvc_proto.checks import Invalid
from coordsvc_proto.messages import Done
from coordsvc_proto.net.address import Address
from coordsvc_proto.net.credentials import read_certificates
from tests.integration.xla.raw import Raw, all_pass, failure
from tests.support.harness import NEVER, PATIENCE, Questions

ANY_PORT = Address("127.0.0.1", 0)


class Rig(Questions):
    def __init__(self, stack):
        self._stack = stack

    async def serve(self, count, *, store=None, access=OPEN, join_timeout=NEVER, **settings):
        jax, timing = JaxSettings(ANY_PORT, count, **settings), Timing(join_timeout=join_timeout)
        server = Server(ANY_PORT, timing, NEVER, store, access=access, jax=jax)
        await self._stack.enter_async_context(server)
        self.server, self.address = server, str(server.address)
        self.jax_address = str(server.jax_address)

    def client(self, task_id, credentials=None):
        channel = (
            grpc.aio.secure_channel(self.jax_address, credentials)
            if credentials
            else grpc.aio.insecure_channel(self.jax_address)
        )
        self._stack.push_async_callback(channel.close)
        return Raw(channel, task_id)

    async def join(self, *task_ids):
        return await asyncio.gather(*(self.client(each).join() for each in task_ids))

    async def start(self, count, **settings):
        await self.serve(count, **settings)
        return await self.join(*range(count))

    def status(self, job="jax"):
        return super().status(job)

    async def until(self, task_id, **fields):
        return await asyncio.to_thread(self.await_task, task_id, **fields)

    async def command(self, command):
        await asyncio.to_thread(ask, [self.server.address], command, Done, PATIENCE)


@pytest.fixture
async def rig():
    async with AsyncExitStack() as stack:
        yield Rig(stack)


@pytest.fixture(params=["coordsvc", pytest.param("jax", marks=pytest.mark.jax)])
async def pair_on_either(request, rig, puppets):
    if request.param == "coordsvc":
        return await rig.start(2)
    rig.jax_address = puppets(1)[0].serve(2, recoverable=True)
    return await rig.join(0, 1)


async def test_counters_and_watching_on_either_service(pair_on_either):
    a, b = pair_on_either
    for counter in range(3):
        assert [each.counter for each in await all_pass([a, b], "x", counter=counter)] == [
            counter
        ] * 2
    assert (await a.call("Heartbeat")).service_incarnation == a.caller.service_incarnation
    assert (await a.watch_until(1, pb.CONNECTED)).incarnation == b.caller.task_incarnation
    await asyncio.gather(a.watch_until(1, pb.DISCONNECTED), b.call("ShutdownTask"))
    assert (await failure(b.poll)).startswith("CANCELLED")


async def test_cancelling_fails_every_waiter_and_drops_nobody_out(rig):
    a, b, c = three = await rig.start(3)
    for name in ("in set-up", "begin_loop", "in a round"):
        assert "nobody waits" in await failure(c.call("CancelBarrier", barrier_id=name))
        waits = [a.barrier(name), b.barrier(name)]
        for task_id in (0, 1):
            await rig.until(task_id, waiting_at=name)
        await a.call("CancelBarrier", barrier_id=name)
        for wait in waits:
            assert (await failure(wait)).startswith("CANCELLED")
        await all_pass(three, name)


async def test_a_call_that_is_abandoned_no_longer_counts(rig):
    a, b = await rig.start(2)
    wait = a.barrier("x")
    await rig.until(0, waiting_at="x")
    assert "already waits at 'x'" in await failure(a.barrier("x"))
    wait.cancel()
    await rig.until(0, waiting_at=None)
    assert "waits for task 0" in await failure(b.barrier("x", timeout=0))


async def test_the_begin_barrier_times_out_and_takes_no_subset(rig):
    a, b = await rig.start(2, begin_barrier="top")
    assert "leave out process_ids" in await failure(a.barrier("top", task_ids=[0]))
    assert "--jax-begin-barrier" in await failure(a.barrier("begin_loop"))
    for _ in ("cold", "running"):
        error = await failure(a.barrier("top", timeout=1))
        assert error.startswith("DEADLINE_EXCEEDED")
        assert error.endswith("raise its timeout")
        await all_pass([a, b], "top", task_ids=[0, 1])


async def test_registering_names_whom_it_lacks_and_can_be_tried_again(rig):
    await rig.serve(2)
    assert "--jax-processes" in await failure(rig.client(2).call("RegisterTask"))
    waiting = rig.client(0).call("RegisterTask")
    await rig.until(0, waiting_at="jax.distributed.initialize")
    assert "waits for task 1" in (await asyncio.to_thread(rig.status)).waits[0]
    waiting.cancel()
    await rig.until(0, state="lost")
    a, _ = await rig.join(0, 1)
    await a.register()
    assert (await rig.until(0, state="unsynced")).incarnation == 2


async def test_one_that_registers_and_never_polls_is_lost(rig):
    await rig.serve(1)
    rig.server._jax._roster().patience = 0  # A short heartbeat timeout would cut connections too.
    await rig.client(0).register()
    await rig.until(0, state="lost", last_error="lost: it registered, and then was silent")


async def test_a_restarted_process_replays_set_up_and_fences_the_old_one(rig):
    old, b = await rig.start(2)
    await all_pass([old, b], "set-up")
    await old.set("topology", b"same")
    (new,) = await rig.join(0)
    assert "another process has connected as task 0" in await failure(old.poll)
    assert "no longer known" in await failure(old.set("k", b""))
    await new.barrier("set-up")
    await new.set("topology", b"same")
    assert (await failure(new.set("topology", b"other"))).startswith("ALREADY_EXISTS")
    assert (await b.watch_until(0, pb.CONNECTED)).incarnation == new.caller.task_incarnation


async def test_keys_go_when_every_process_has_restarted(rig):
    old = await rig.start(2)
    await old[0].set("address", b"old")
    for task_id, each in enumerate(old):
        each.poll.cancel()
        await rig.until(task_id, state="lost")
    a, _ = await rig.join(0, 1)
    assert (await failure(a.call("TryGetKeyValue", key="address"))).startswith("NOT_FOUND")


async def test_keys_but_the_devices_go_when_only_some_are_back_in_time(rig):
    old = await rig.start(2, join_timeout=0)
    await all_pass(old, "begin_loop")
    for key in ("address", "cpu:local_topology/cpu/1"):
        await old[0].set(key, b"old")
    for task_id, each in enumerate(old):
        each.poll.cancel()
        await rig.until(task_id, state="lost")
    (early,) = await rig.join(0)
    await early.set("address", b"new")
    assert (await early.call("TryGetKeyValue", key="cpu:local_topology/cpu/1")).kv.value == b"old"
    (late,) = await rig.join(1)
    assert (await late.call("TryGetKeyValue", key="address")).kv.value == b"new"


async def test_a_directory_may_hold_more_keys_than_there_can_be_open_calls(rig, monkeypatch):
    monkeypatch.setattr(limits, "MAX_OPEN_CALLS", 4)
    (a,) = await rig.start(1)
    for number in range(20):
        await a.set(f"d/{number}", b"")
    await a.call("DeleteKeyValue", key="d")
    assert not (await a.call("GetKeyValueDir", directory_key="d")).kv


async def test_the_status_shows_waits_for_keys_but_not_the_standing_one(rig):
    (a,) = await rig.start(1)
    waits = [a.call("GetKeyValue", key=key) for key in ("RECEIVED_PREEMPTION_NOTICE", "k")]
    await rig.until(0, waiting_at="key k")
    await a.set("k", b"v")
    await rig.until(0, waiting_at=None)
    await a.set("RECEIVED_PREEMPTION_NOTICE", b"now")
    assert [(await each).kv.value for each in waits] == [b"now", b"v"]


async def test_a_roll_call_stops_waiting_for_the_dead_and_the_signed_off(rig):
    a, b, c = await rig.start(3, clean_exit="exited with status 0")
    roll = asyncio.create_task(a.alive())
    await rig.until(0, waiting_at="live_devices")
    b.poll.cancel()
    assert "connection closed" in (await a.watch_until(1, pb.ERROR)).error_message
    await rig.until(2, holding_up="live_devices")
    await c.call("ShutdownTask")
    assert await roll == [0]


@pytest.mark.parametrize("name", ["in set-up", "begin_loop"])
async def test_shutting_down_withdraws_the_waits_of_other_threads(rig, name):
    a, b = await rig.start(2, clean_exit="exited with status 0")
    wait = a.barrier(name)
    await rig.until(0, waiting_at=name)
    await a.call("ShutdownTask")
    assert (await failure(wait)).startswith("CANCELLED")
    assert "waits for task 0" in await failure(b.barrier(name, timeout=0))


async def test_a_death_does_not_make_a_roll_call_count_everyone_again(rig, monkeypatch):
    first, *_, last = await rig.start(8)
    roll = first.call("GetAliveTasks")
    await rig.until(0, waiting_at="live_devices")
    counts, counted = RollCalls.counts, set()
    monkeypatch.setattr(RollCalls, "counts", lambda s, c: counted.add(c.id) or counts(s, c))
    last.poll.cancel()
    await first.watch_until(7, pb.ERROR)
    assert counted == {7}
    roll.cancel()


async def test_a_roll_call_does_not_wait_for_a_joiner(rig):
    a, old = await rig.start(2)
    await all_pass([a, old], "begin_loop")
    (new,) = await rig.join(1)
    assert "go back to begin_loop" in await failure(new.alive())
    joining = new.barrier("begin_loop")
    await rig.until(1, waiting_at="begin_loop")
    assert await a.alive() == [0]
    await asyncio.gather(joining, a.barrier("begin_loop"))
    assert await asyncio.gather(a.alive(), new.alive()) == [[0, 1], [0, 1]]


async def test_a_wait_in_another_thread_outlasts_its_round_and_counts_joiners(rig):
    a, b, _ = three = await rig.start(3)
    await all_pass(three, "begin_loop")
    (new,) = await rig.join(2)
    background = a.barrier("upload")
    await rig.until(0, waiting_at="upload")
    joining = new.barrier("begin_loop")
    await rig.until(2, waiting_at="begin_loop")
    await asyncio.gather(joining, all_pass([a, b], "begin_loop"))
    second = b.barrier("upload")
    await rig.until(1, waiting_at="upload")
    await asyncio.gather(background, second, new.barrier("upload"))


async def test_a_wait_in_another_thread_follows_its_process_into_the_first_round(rig):
    a, b = pair = await rig.start(2)
    background = a.barrier("upload")
    await rig.until(0, waiting_at="upload")
    await all_pass(pair, "begin_loop")
    await asyncio.gather(background, b.barrier("upload"))


async def test_exclusion_ends_each_of_a_processs_waits(rig):
    a, _ = pair = await rig.start(2)
    await all_pass(pair, "begin_loop")
    waits = [a.barrier("x"), a.barrier("y"), a.call("GetAliveTasks")]
    while len((await asyncio.to_thread(rig.status)).waits) < 3:
        await asyncio.sleep(0.01)
    await rig.command(admin.ExcludeTaskRequest("jax", 0))
    for wait in waits:
        assert "an operator excluded it" in await failure(wait)


@pytest.mark.parametrize("unrecoverable", [False, True])
async def test_a_reported_error(rig, unrecoverable):
    a, b = await rig.start(2, unrecoverable=unrecoverable)
    await b.call("ReportErrorToService", error_code=13, error_message="the device hung")
    assert "the device hung" in await failure(b.poll)
    await rig.until(1, state="failed", last_error="the device hung")
    if unrecoverable:
        assert "the device hung" in await failure(a.poll)
    else:
        assert await a.alive() == [0]


async def test_unrecoverable_processes_shut_down_together(rig, monkeypatch):
    a, b = await rig.start(2, unrecoverable=True)
    first = a.call("ShutdownTask")
    await rig.until(0, waiting_at="jax.distributed.shutdown")
    await asyncio.gather(first, b.call("ShutdownTask"))
    assert "has finished" in await failure(rig.client(0).call("RegisterTask"))

    await rig.command(admin.DeleteJobRequest("jax"))
    a, b = await rig.join(0, 1)
    monkeypatch.setattr("coordsvc.server.xla.service._MARGIN", PATIENCE * 2)
    assert "waits for task 1" in await failure(a.call("ShutdownTask", deadline=PATIENCE))
    assert "job 'jax' failed" in await failure(b.poll)


async def test_an_abort_reaches_every_poll(rig):
    pair = await rig.start(2)
    await rig.command(admin.AbortJobRequest("jax", "wrong data"))
    for each in pair:
        assert "aborted: wrong data" in await failure(each.poll)


async def test_a_bad_request_fails_its_sender_alone(rig):
    (a,) = await rig.start(1)
    for method in pb.DESCRIPTOR.services_by_name["CoordinationService"].methods:
        garbage = a.channel.unary_unary(f"/{SERVICE}/{method.name}")(b"\xff")
        assert (await failure(garbage)).startswith("INVALID_ARGUMENT")
    assert "the key is empty" in await failure(a.set("//", b""))
    assert "MAX_NAME_BYTES" in await failure(a.barrier("x" * 2000))
    await a.barrier("extreme", timeout=2**63 - 1, counter=2**63 - 1)
    await a.barrier("negative", timeout=-1, counter=-1)
    assert await a.alive() == [0]


class Elected(MemoryStore):
    elects = True

    def __init__(self):
        super().__init__()
        self.turns = asyncio.Queue()

    async def load(self):
        await self.turns.get()
        return await super().load()

    async def watch(self):
        await self.turns.get()
        raise Deposed("the test said so")


async def test_a_standby_asks_for_a_retry_and_a_new_term_knows_no_old_process(rig):
    await rig.serve(1, store=(store := Elected()))
    old = rig.client(0)
    refused = old.call("RegisterTask")
    assert await failure(refused) == "UNAVAILABLE: this coordinator is standing by or stopping"
    assert not await refused.trailing_metadata()
    store.turns.put_nowait("lead")
    await old.join()
    store.turns.put_nowait("step down")
    assert (await failure(old.poll)).startswith("UNAVAILABLE")
    store.turns.put_nowait("lead")
    assert "the coordinator restarted" in await failure(old.call("Heartbeat"))
    await rig.until(0, state="lost")


async def test_a_token_does_not_guard_the_port(rig, pki):
    tls = read_certificates(None, pki.good.cert, pki.good.key)
    jax = JaxSettings(Address("0.0.0.0", 0), 1)
    for access in (OPEN, Access("token"), Access("token", tls)):
        with pytest.raises(Invalid, match="JAX sends no token"):
            await Server(ANY_PORT, Timing(), access=access, jax=jax).__aenter__()
    (a,) = await rig.start(1, access=Access("token", tls))
    assert await a.alive() == [0]


async def test_mutual_tls_admits_only_signed_clients(rig, pki):
    def credentials(tls):
        return grpc.ssl_channel_credentials(*read_certificates(tls.ca, tls.cert, tls.key).contents)

    good = pki.good
    await rig.serve(1, access=Access(tls=read_certificates(good.ca, good.cert, good.key)))
    for bad in (None, credentials(pki.ca), credentials(pki.foreign)):
        assert (await failure(rig.client(0, bad).register())).startswith("UNAVAILABLE")
    a = await rig.client(0, credentials(good)).join()
    waits = [a.call("GetKeyValue", key="k") for _ in range(2 * limits.MAX_STREAMS)]
    await a.set("k", b"v")
    assert {(await each).kv.value for each in waits} == {b"v"}
