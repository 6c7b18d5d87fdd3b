"""Real relays, between real or raw clients and a real coordinator."""

import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest

from coordsvc_client import connect, connect_sync
from coordsvc_proto import limits
from tests.support.harness import NEVER, Coordinator, eventually, free_address, peak_memory
from tests.support.health import serves
from tests.support.raw_stream import call

COUNT_ARRIVALS = f"""
from coordsvc.relay import batch
from coordsvc.relay import batching
from coordsvc_proto import wire
batching.LONG = {NEVER}
def take(self, original=batch.Batch.take):
    message = original(self)
    if count := sum(each.call.HasField("barrier") for each in wire.client_frames(message)):
        print(count)
    return message
batch.Batch.take = take
"""


async def test_the_arrivals_of_32_clients_go_up_as_one_message_through_two_relays(serve, relay):
    upper = relay(serve(), patch=COUNT_ARRIVALS)
    lower = relay(upper, patch=COUNT_ARRIVALS)

    async def work(task_id):
        async with connect(lower.address, job="job", task_id=task_id, num_tasks=32) as client:
            async for rnd in client.loop(3, timeout=None):
                client.report({"loss": 1.0})
                done = await client.barrier("end_loop", payload=b"%d" % task_id, timeout=None)
                assert done.payloads == {each: b"%d" % each for each in rnd.members}

    await asyncio.gather(*map(work, range(32)))
    for each in (lower, upper):
        each.process.expect(r"\A(32\n){3}")


def test_operators_observers_and_health_pass_through(serve, relay, proxy, cli):
    coordinator = serve()
    front, fallback = relay(coordinator), proxy(coordinator.address)
    assert serves(front)
    with (
        connect_sync(
            f"{front.address},{fallback.address}", job="a", task_id=0, num_tasks=1
        ) as task,
        connect_sync(front.address, job="b", observer=True) as observer,
    ):
        task.begin_loop()
        assert (task.kv.increment("n"), observer.kv.increment("n")) == (1, 1)
        assert (task.local_host, task.encrypted) == ("127.0.0.1", False)
        cli("exclude", "a", 0, "--address", front.address).succeeds()
        assert front.status("a").tasks[0].state == "unsynced"
        assert front.status("no such job") is None
    assert fallback.connections == 0
    coordinator.process.reap()
    eventually(lambda: not serves(front))
    status = cli("status", "--address", front.address)
    assert (status.wait(), "the relay reaches no coordinator" in status.err) == (1, True)


def test_bad_streams_end_alone(serve, relay, open_stream):
    front = relay(serve("--reconnect-grace", 0))
    bystander = open_stream(front)
    bystander.join([0], 1, job="bystander")
    for task_id, data in enumerate([b"\xff\xff\xff", bytes(limits.MAX_MESSAGE_BYTES + 1)]):
        stream = open_stream(front)
        stream.join([task_id], 2)
        stream.send_bytes(data)
        with pytest.raises(grpc.RpcError) as caught:
            stream.receive()
        assert caught.value.code().name in ("INVALID_ARGUMENT", "RESOURCE_EXHAUSTED")
        front.await_task(task_id, state="lost")
    flood, count = open_stream(front), 3 * limits.MAX_RELAY_FRAMES
    flood.send(*[{"slot": each} for each in range(count)])
    flood.send_bytes(None)
    assert sum(len(batch.frames) for batch in flood.call) == count
    bystander.send(call(0, 1, begin_loop={}))
    assert bystander.receive().round_started.number == 1
    assert "lost the stream" not in front.process.err


@pytest.mark.slow
def test_a_task_that_asks_for_much_and_reads_nothing_delays_nobody(serve, relay, open_stream):
    front = relay(serve("--reconnect-grace", 0, "--heartbeat-timeout", NEVER))
    with connect_sync(front.address, job="job", observer=True) as other:
        other.kv.set("big", bytes(4 << 20))
        deaf = open_stream(front)
        deaf.join([0], 1)
        # 4 GiB of answers, with a counter that shows how far the coordinator has read.
        requests = [{"get_key": {"key": "big"}}, {"increment_key": {"key": "n", "by": 1}}] * 1000
        deaf.send(*[call(0, n, **each) for n, each in enumerate(requests, start=1)])
        other.kv.get("n")
        for _ in range(200):
            other.kv.increment("others go on")
        assert int(other.kv.get("n")) < 40
        deaf.call.cancel()
        front.await_task(0, state="lost")


def test_many_waits_for_keys_do_not_hold_up_the_calls_behind_them(serve, relay, open_stream):
    stream, count = open_stream(relay(serve())), 5 * limits.MAX_RELAY_READS
    stream.join([0], 1)
    waits = [call(0, n + 1, get_key={"key": "k", "wait": True}) for n in range(count)]
    stream.send(*waits, call(0, count + 1, set_key={"key": "k"}))
    answered = set()
    while len(answered) <= count:
        answered.update(stream.receive().call_ids)


@pytest.mark.slow
def test_a_stream_that_falls_too_far_behind_is_ended(serve, relay, open_stream):
    lower_limit = "from coordsvc_proto import limits\nlimits.MAX_RELAY_BACKLOG_BYTES = 8 << 20"
    front = relay(serve("--reconnect-grace", 0, "--heartbeat-timeout", NEVER), patch=lower_limit)
    deaf = open_stream(front)
    deaf.join([0], 1)
    waits = [call(0, n, get_key={"key": str(n), "wait": True}) for n in range(1, 25)]
    deaf.send(*waits, call(0, 25, drop_out={}))
    deaf.receive()
    with connect_sync(front.address, job="job", observer=True) as other:
        for n in range(1, 25):
            other.kv.set(str(n), bytes(4 << 20))
        front.await_task(0, state="lost")
    with pytest.raises(grpc.RpcError, match="MAX_RELAY_BACKLOG_BYTES"):
        list(deaf.call)


@pytest.mark.skipif(not Path("/proc/self").exists(), reason="reads the peak memory from /proc")
@pytest.mark.slow
def test_a_release_takes_less_memory_than_a_copy_for_each_member(serve, relay, open_stream):
    front, tasks, gathered = relay(serve("--heartbeat-timeout", NEVER)), 64, 8 << 20
    streams = [open_stream(front) for _ in range(tasks)]
    for task_id, stream in enumerate(streams):
        stream.join([task_id], tasks)
    before, arrival = peak_memory(front.process), {"name": "x", "payload": bytes(gathered // tasks)}
    for task_id, stream in enumerate(streams):
        stream.send(call(task_id, 1, setup_barrier=arrival))
    with ThreadPoolExecutor(tasks) as pool:
        assert set(pool.map(lambda each: len(each.receive().released.payloads), streams)) == {tasks}
    assert peak_memory(front.process) - before < tasks * gathered


def test_a_coordinator_from_before_relays_will_do(patched_cli, relay):
    older = (
        "import grpc\nfrom coordsvc.server import Server\n"
        "async def lacks(self, _, context): await context.abort(grpc.StatusCode.UNIMPLEMENTED)\n"
        "Server._get_timeouts = lacks"
    )
    serving = patched_cli(older, "serve", "--listen", "127.0.0.1:0", "--store", "memory")
    with connect_sync(relay(Coordinator(serving)).address, job="job", observer=True) as client:
        assert client.kv.increment("n") == 1


@pytest.mark.slow
def test_run_puts_its_workers_behind_a_relay_and_restarts_them(serve, cli):
    source = (
        "import os, coordsvc_client\n"
        "with coordsvc_client.connect_sync() as client:\n"
        "    for rnd in client.loop(3):\n"
        "        if (client.task_id, client.incarnation) == (0, 1): os.kill(os.getpid(), 9)\n"
        "print(os.environ['COORDSVC_ADDRESS'])"
    )
    coordinator = serve("--reconnect-grace", NEVER)
    words = ("--address", coordinator.address, "--relay", "--min-tasks", 2)
    run = cli("run", "-n", 2, *words, "--", sys.executable, "-c", source)
    address = run.expect(r"\[relay\] listening on (\S+)\n")[1]
    assert sorted(run.succeeds().splitlines()) == [f"[task {n}] {address}" for n in range(2)]
    assert "killed by SIGKILL; restart 1" in run.err


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("run -n 1 --relay -- true", "give its --address"),
        ("relay --address {free} --listen {free}", "is this relay itself"),
        ("relay --address {free} --one-way-tls", "needs --tls-ca"),
        ("relay --address {free} --listen 0.0.0.0:0", "would be open to anyone"),
        ("chaos -n 1 --faults kill-relay -- true", "give --relays"),
    ],
)
@pytest.mark.sampled(3)
def test_bad_flags(cli, words, complaint):
    command = cli(*words.format(free=free_address()).split())
    assert (command.wait(), complaint in command.err) == (2, True)
