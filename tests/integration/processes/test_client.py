"""The client's API against a real coordinator."""

import asyncio
import inspect
import math
import os
import pickle
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import coordsvc_client
from coordsvc_client import InvalidRequest, connect, connect_sync
from coordsvc_proto import limits, wire
from tests.support.harness import NEVER, PATIENCE, eventually, free_address

ALONE = {"job": "job", "task_id": 0, "num_tasks": 1}


async def test_many_clients_in_one_process_beside_the_program_s_own_grpc_aio(coordinator):
    async with grpc.aio.insecure_channel(coordinator.address) as own, AsyncExitStack() as stack:
        clients = [
            await stack.enter_async_context(
                connect(coordinator.address, job="job", task_id=task_id, num_tasks=16)
            )
            for task_id in range(16)
        ]

        async def work(client):
            async for rnd in client.loop(5):
                done = await client.barrier("sync", payload=bytes([rnd.rank]))
                assert b"".join(done.payloads.values()) == bytes(range(16))
                await health_pb2_grpc.HealthStub(own).Check(health_pb2.HealthCheckRequest())

        await asyncio.gather(*map(work, clients))
    assert coordinator.status().state == "finished"


def test_every_blocking_method(coordinator):
    with connect_sync(coordinator.address, **ALONE, metadata=b"me") as client:
        assert (client.task_id, client.incarnation) == (0, 1)
        assert client.barrier("ready", payload=bytearray(b"x")).payloads == {0: b"x"}
        client.kv.set("a/1", b"one")
        assert (client.kv.get("a/1"), client.kv.increment("a/n")) == (b"one", 1)
        client.kv.delete("a/1")
        assert (client.kv.try_get("a/1"), client.kv.list("a/")) == (None, {"a/n": b"1"})
        rnd = client.begin_loop(step=4)
        assert rnd.side_barrier("upload").ok
        assert rnd.metadata == {0: b"me"}
        client.drop_out()
        assert rnd.wait_departure() == (0,)
        with rnd:
            client.barrier("sync")
            pytest.fail("an unsynced task passed a barrier")
        assert [each.step for each in client.loop(7, start=lambda: 4)] == [4, 5, 6]
        client.report({"loss": 0.5}, step=6)
        assert client.status().tasks[0].metrics == {"loss": 0.5}
        client.abort("enough")
        with pytest.raises(coordsvc_client.JobFailed, match="enough"):
            client.wait_finished()


def test_the_two_clients_have_the_same_methods_and_arguments():
    def surface(kind):
        return {
            name: [(p.name, p.kind, p.default) for p in inspect.signature(each).parameters.values()]
            for name, each in inspect.getmembers(kind, inspect.isfunction)
            if not name.startswith("_")
        }

    assert surface(coordsvc_client.SyncClient) == surface(coordsvc_client.Client)
    assert surface(coordsvc_client.SyncRound) == surface(coordsvc_client.Round)
    assert inspect.signature(connect_sync).parameters == inspect.signature(connect).parameters


async def test_one_client_from_many_threads_and_event_loops(coordinator):
    async with connect(coordinator.address, **ALONE) as client:

        async def count():
            return [await client.kv.increment("count") for _ in range(100)]

        counts = await asyncio.gather(*[asyncio.to_thread(asyncio.run, count()) for _ in range(6)])
    assert sorted(each for counted in counts for each in counted) == list(range(1, 601))


def test_calls_happen_once_through_a_storm_of_cut_connections(serve, proxy):
    flaky = proxy(serve("--reconnect-grace", NEVER).address)
    with connect_sync(flaky.address, **ALONE) as client, ThreadPoolExecutor(1) as pool:
        client.begin_loop()

        def count():
            counts = []
            while flaky.connections < 30:
                counts.append(client.kv.increment("count"))
                assert client.barrier("sync").ok
            return counts

        counting = pool.submit(count)
        while not counting.done():
            flaky.cut()
            time.sleep(0.02)
        assert counting.result() == list(range(1, client.kv.increment("count")))


async def test_it_reconnects_and_gives_notice_while_the_event_loop_is_blocked(serve, proxy):
    coordinator = serve("--reconnect-grace", NEVER)
    flaky = proxy(coordinator.address)
    async with connect(flaky.address, **ALONE) as client:
        loop = client.loop(1)
        await anext(loop)
        flaky.cut()
        client.notify_preemption()
        coordinator.await_task(0, has_preemption_notice=True, state="synced")  # Blocks the loop.
        assert flaky.connections == 2
        assert await anext(loop, None) is None


async def test_a_cancelled_barrier_drops_the_task_out(coordinator):
    sizes = {"job": "job", "num_tasks": 2}
    async with (
        connect(coordinator.address, task_id=0, **sizes) as first,
        connect(coordinator.address, task_id=1, **sizes) as second,
    ):
        rnd, _ = await asyncio.gather(first.begin_loop(), second.begin_loop())
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(second.barrier("sync"), 0.01)
        assert await rnd.wait_departure() == (1,)


@pytest.mark.slow
async def test_the_largest_payloads_get_through(coordinator):
    payload = os.urandom(limits.MAX_PAYLOAD_BYTES)

    async def work(task_id):
        async with connect(coordinator.address, job="job", task_id=task_id, num_tasks=3) as client:
            await client.begin_loop()
            return (await client.barrier("sync", payload=payload)).payloads

    assert await asyncio.gather(*map(work, range(3))) == [dict.fromkeys(range(3), payload)] * 3


def test_errors_can_be_pickled(coordinator):
    with (
        pytest.raises(coordsvc_client.BarrierTimeout) as caught,
        connect_sync(coordinator.address, job="job", task_id=0, num_tasks=2) as client,
    ):
        client.barrier("ready", timeout=0)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (str(copy), copy.missing, copy.arrived) == (str(caught.value), (1,), (0,))


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda client: client.barrier(""), "name is empty"),
        (lambda client: client.barrier(b"sync"), "must be a str"),
        (lambda client: client.barrier("\udcff"), "not valid Unicode"),
        (lambda client: client.barrier("begin_loop"), "reserved"),
        (lambda client: client.barrier("sync", payload="text"), "must be bytes"),
        (lambda client: client.barrier("sync", payload=5), "must be bytes"),
        (lambda client: client.barrier("sync", tasks=0), "collection of task ids"),
        (lambda client: client.barrier("sync", tasks=[]), "tasks is empty"),
        (lambda client: client.barrier("sync", tasks=[-1, 0]), "from 0 up"),
        (lambda client: client.barrier("sync", timeout=-1), "seconds from 0 up"),
        (lambda client: client.barrier("sync", timeout=math.nan), "seconds from 0 up"),
        (lambda client: client.barrier("sync", timeout="5"), "number of seconds"),
        (lambda client: client.barrier("sync", on_timeout="skip"), "'fail' or 'exclude'"),
        (lambda client: client.begin_loop(step=1.5), "must be an integer"),
        (lambda client: client.loop(start=-1), "give 0 or more"),
        (lambda client: next(client.loop(start=lambda: None)), r"what start\(\) returns"),
        (lambda client: client.kv.set("key", None), "must be bytes"),
        (lambda client: client.report({"loss": "0.5"}), "real number"),
        (lambda client: client.report({1: 0.5}), "must be a str"),
        (lambda client: client.report(0.5), "map names to numbers"),
    ],
)
def test_a_bad_argument_says_what_is_wrong_and_changes_nothing(shared, request, call, complaint):
    with connect_sync(shared.address, **ALONE | {"job": request.node.name}) as client:
        client.begin_loop()
        with pytest.raises(InvalidRequest, match=complaint):
            call(client)
        assert client.barrier("sync", timeout=math.inf).ok


async def test_the_wrong_kind_of_with_gets_a_hint():
    address = free_address()
    with pytest.raises(TypeError, match="with connect_sync"), connect(address, **ALONE):
        pass
    with pytest.raises(TypeError, match="async with connect"):
        async with connect_sync(address, **ALONE):
            pass
    for either in (connect, connect_sync):
        with pytest.raises(TypeError, match="works only as"):
            await either(address, **ALONE)


def test_a_client_is_of_no_use_after_its_block(shared):
    with connect_sync(shared.address, **ALONE) as client:
        pass
    with pytest.raises(InvalidRequest, match="has left the job"):
        client.kv.try_get("key")
    eventually(lambda: not any("coordsvc" in each.name for each in threading.enumerate()))


@pytest.mark.jax
def test_jax_and_numpy_scalars_are_reported_without_waiting_for_them(coordinator):
    import jax.numpy as jnp
    import numpy as np

    class StillComputing:
        def __init__(self):
            self.finished = threading.Event()

        def is_ready(self):
            return self.finished.is_set()

        def __float__(self):
            assert self.finished.wait(PATIENCE)
            return 1.0

    with connect_sync(coordinator.address, job="job", task_id=np.int64(0), num_tasks=1) as client:
        slow = StillComputing()
        client.report({"loss": slow}, step=1)
        scalars = {"loss": jnp.bfloat16(2), "count": np.int64(3), "bad": jnp.float32("nan")}
        client.report(scalars, step=jnp.int32(2))
        assert client.barrier("ready", ok=jnp.isfinite(1.0), tasks=np.arange(1)).ok
        with pytest.raises(InvalidRequest, match=r"shape \(2,\)"):
            client.report({"loss": jnp.zeros(2)})
        slow.finished.set()
        task = coordinator.await_task(0, step=2)
    assert [each.metrics["loss"] for each in task.history] == [1, 2]
    assert task.metrics["count"] == 3
    assert math.isnan(task.metrics["bad"])


@pytest.mark.slow
def test_a_worker_may_start_before_the_coordinator(serve, caplog):
    address = free_address()
    with ThreadPoolExecutor(1) as pool:

        def work():
            with connect_sync(address, **ALONE, connect_timeout=PATIENCE) as client:
                return client.barrier("ready")

        working = pool.submit(work)
        eventually(lambda: f"waiting for a coordinator at {address}" in caplog.text)
        serve(listen=address)
        assert working.result().ok


@pytest.mark.parametrize("listens", [False, True], ids=["refused", "silent"])
def test_no_coordinator_is_an_error_with_the_address(listens):
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        if listens:
            holder.listen()
        address = f"127.0.0.1:{holder.getsockname()[1]}"
        with pytest.raises(coordsvc_client.CoordinatorUnavailable, match=address):
            connect_sync(address, **ALONE, connect_timeout=0.2).__enter__()


def test_a_coordinator_that_dies_or_restarts_is_a_clear_error(serve):
    first = serve()
    with (
        connect_sync(first.address, **ALONE) as patient,
        connect_sync(first.address, job="job", observer=True, connect_timeout=0.2) as hasty,
    ):
        first.process.signal(signal.SIGKILL)
        first.process.wait()
        with pytest.raises(coordsvc_client.CoordinatorUnavailable):
            hasty.status()
        serve(listen=first.address)
        with pytest.raises(coordsvc_client.JobFailed, match="restarted without it"):
            patient.barrier("ready")


def test_the_first_address_that_answers_is_used(coordinator):
    port = coordinator.address.rpartition(":")[2]
    with connect_sync(f"{free_address()}, http://localhost:{port}/", **ALONE) as client:
        assert client.barrier("ready").ok


def test_ipv6(serve):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    coordinator = serve(listen="[::1]:0")
    assert coordinator.address.startswith("[::1]:")
    with connect_sync(coordinator.address, **ALONE) as client:
        assert client.barrier("ready").ok
        assert client.local_host == "::1"


def test_a_server_that_is_no_coordinator_or_denies_access_is_an_error_at_once():
    def deny(requests, context):
        context.abort(
            grpc.StatusCode.UNAUTHENTICATED, dict(context.invocation_metadata())["authorization"]
        )

    methods = {"Session": grpc.stream_stream_rpc_method_handler(deny)}
    for handlers, error, text in [
        ([], coordsvc_client.CoordinatorUnavailable, "is no coordinator"),
        (
            [grpc.method_handlers_generic_handler(wire.SERVICE, methods)],
            coordsvc_client.AccessDenied,
            "Bearer abc",
        ),
    ]:
        with ThreadPoolExecutor(1) as pool:
            server = grpc.server(pool, handlers)
            port = server.add_insecure_port("127.0.0.1:0")
            server.start()
            with pytest.raises(error, match=text):
                connect_sync(f"127.0.0.1:{port}", **ALONE, token="abc").__enter__()
            server.stop(None).wait()
