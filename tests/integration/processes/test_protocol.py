"""The server, spoken to with nothing but the .proto, as a client in another language would."""

import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
from google.protobuf import descriptor_pb2
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

import coordsvc_client
from coordsvc_proto import coordinator_pb2 as pb
from coordsvc_proto import limits
from tests.support.harness import NEVER, peak_memory
from tests.support.raw_stream import SERVICE, call, hello


def test_one_stream_carries_many_tasks_and_membership_travels_only_as_changes(serve, open_stream):
    stream, tasks = open_stream(serve("--reconnect-grace", 0)), range(1000)
    stream.join(tasks, 1000)
    stream.send(*[call(each, 1, begin_loop={}) for each in tasks])
    first = stream.receive()
    assert (list(first.slots), set(first.call_ids)) == (list(tasks), {1})
    assert first.round_started.members.bounds == [0, 1000]
    stream.send(*[call(each, 2, acks=[1], begin_loop={}) for each in tasks])
    assert stream.receive().round_started.ByteSize() < 20
    survivors = [each for each in tasks if each != 7]
    stream.send({"slot": 7, "detach": {}}, *[call(each, 3, begin_loop={}) for each in survivors])
    third = stream.receive().round_started
    assert (third.departed.bounds, third.HasField("members")) == ([7, 8], False)


@pytest.mark.parametrize(
    ("request_", "complaint"),
    [
        ({}, "has no request"),
        ({"barrier": {"round": 1}}, "name is empty"),
        ({"barrier": {"name": "x", "tasks": {"bounds": [5, 1]}}}, "strictly increasing"),
        ({"barrier": {"name": "x", "tasks": {"bounds": [0]}}}, "even in number"),
        ({"barrier": {"name": "x", "tasks": {"bounds": [0, 2**32 - 1]}}}, "MAX_TASKS"),
        ({"barrier": {"name": "x", "on_timeout": 9}}, "not a value of OnTimeout"),
        ({"begin_loop": {"timeout": float("nan")}}, "seconds from 0 up"),
        ({"begin_loop": {}, "waited": float("inf")}, "finite seconds"),
        ({"setup_barrier": {"name": "x"}}, "past its first begin_loop"),
        ({"set_key": {"key": "k" * 5000}}, "MAX_NAME_BYTES"),
        ({"report": {"samples": [{}] * 101}}, "MAX_HISTORY_REPORTS"),
        ({"get_status": {}, "acks": range(20_000)}, "MAX_OPEN_CALLS"),
        ({"leave": {}}, "has no reason"),
        ({"leave": {"reason": "LEAVE_REASON_FAILED", "error": "e" * 9000}}, "MAX_ERROR_BYTES"),
    ],
)
def test_a_bad_call_fails_alone(shared, open_stream, request, request_, complaint):
    stream = open_stream(shared)
    stream.join([0, 1], 2, job=request.node.name)
    stream.send(call(0, 1, begin_loop={}), call(1, 1, begin_loop={}))
    stream.receive()
    arrival = {"round": 1, "name": "sync"}
    stream.send(call(0, 2, barrier=arrival), call(1, 2, **request_), call(1, 3, barrier=arrival))
    refused, released = stream.receive(), stream.receive()
    assert (refused.slots, refused.call_ids) == ([1], [2])
    assert refused.error.code == pb.ERROR_CODE_INVALID_REQUEST
    assert complaint in refused.error.message
    assert (released.slots, released.call_ids) == ([0, 1], [2, 3])


@pytest.mark.parametrize(
    ("frame", "complaint"),
    [
        (call(9, 1, get_status={}), "send Hello first"),
        ({"slot": 9}, "has no body"),
        (hello(9, job=""), "name is empty"),
        (hello(9, job="job", nonce=b"short"), "nonce has 5 bytes"),
        (hello(9, job="job", task_id=0, num_tasks=2**31), "MAX_TASKS"),
        (hello(9, job="job", metadata=bytes(100_000)), "MAX_METADATA_BYTES"),
        (hello(1, job="job"), "has had its Hello"),
    ],
)
def test_a_frame_out_of_order_ends_only_its_slot(shared, open_stream, request, frame, complaint):
    stream = open_stream(shared)
    stream.join([0, 1], 2, job=request.node.name)
    stream.send(frame, call(0, 1, get_status={}))
    goodbye = stream.receive()
    assert goodbye.slots == [frame["slot"]]
    assert complaint in goodbye.goodbye.error.message
    assert stream.receive().job_status.tasks[0].state == "unsynced"


def test_a_slot_that_is_refused_and_then_welcomed_is_lost_with_its_stream(serve, open_stream):
    coordinator = serve("--reconnect-grace", 0)
    stream = open_stream(coordinator)
    stream.send(call(0, 1, drop_out={}), hello(0, job="job", task_id=0, num_tasks=2))
    assert [stream.receive().WhichOneof("body") for _ in range(2)] == ["goodbye", "welcome"]
    stream.send_bytes(None)
    assert list(stream.call) == []
    assert coordinator.task(0).state == "lost"


@pytest.mark.parametrize("data", [b"\xff\xff\xff", bytes(limits.MAX_MESSAGE_BYTES + 1)], ids=len)
def test_garbage_ends_only_its_stream(shared, open_stream, data):
    bystander, stream = open_stream(shared), open_stream(shared)
    bystander.join([0], 1, job=f"garbage {len(data)}")
    stream.send_bytes(data)
    with pytest.raises(grpc.RpcError) as caught:
        stream.receive()
    assert caught.value.code().name in ("INVALID_ARGUMENT", "RESOURCE_EXHAUSTED")
    bystander.send(call(0, 1, begin_loop={}))
    assert bystander.receive().round_started.number == 1


@pytest.mark.slow
def test_a_client_that_never_acknowledges_is_refused_at_the_limit(shared, open_stream):
    stream, count = open_stream(shared), limits.MAX_OPEN_CALLS + 1
    stream.join([0], 1, job="forgetful")
    stream.send(*[call(0, each + 1, increment_key={"key": "n", "by": 1}) for each in range(count)])
    *_, last_good, refused = (stream.receive() for _ in range(count))
    assert last_good.key_values.items["n"] == b"%d" % limits.MAX_OPEN_CALLS
    assert "MAX_OPEN_CALLS" in refused.error.message


def test_a_client_that_stops_reading_is_not_read_and_delays_nobody(serve, open_stream):
    coordinator = serve("--reconnect-grace", 0, "--heartbeat-timeout", NEVER)
    with coordsvc_client.connect_sync(coordinator.address, job="job", observer=True) as other:
        other.kv.set("big", bytes(4 << 20))
        deaf = open_stream(coordinator)
        deaf.join([0], 1)
        # 4 GiB of answers, with a counter that shows how far the server has read.
        pairs = (
            (
                call(0, n, get_key={"key": "big"}),
                call(0, n + 1, increment_key={"key": "n", "by": 1}),
            )
            for n in range(1, 2000, 2)
        )
        deaf.send(*[frame for pair in pairs for frame in pair])
        for _ in range(500):
            other.kv.increment("others go on")
        assert int(other.kv.try_get("n") or 0) < 20
        deaf.call.cancel()
        coordinator.await_task(0, state="lost")


@pytest.mark.skipif(not Path("/proc/self").exists(), reason="reads the peak memory from /proc")
@pytest.mark.slow
def test_a_release_takes_less_memory_than_a_copy_for_each_member(serve, open_stream):
    coordinator, tasks, gathered = serve("--heartbeat-timeout", NEVER), 64, 8 << 20
    streams = [open_stream(coordinator) for _ in range(tasks)]
    for task_id, stream in enumerate(streams):
        stream.join([task_id], tasks)
    before, arrival = (
        peak_memory(coordinator.process),
        {"name": "x", "payload": bytes(gathered // tasks)},
    )
    for task_id, stream in enumerate(streams):
        stream.send(call(task_id, 1, setup_barrier=arrival))
    with ThreadPoolExecutor(tasks) as pool:
        counts = pool.map(lambda each: len(each.receive().released.payloads), streams)
        assert set(counts) == {tasks}
    assert peak_memory(coordinator.process) - before < tasks * gathered


def test_the_client_skips_news_from_a_later_revision():
    def session(batches, context):
        news = pb.ServerFrame(slots=[0], call_ids=[0])
        news.MergeFromString(b"\xfa\x07\x00")  # An empty message in field 127.
        for frame in (frame for batch in batches for frame in batch.frames):
            body = {"done": {}} if frame.call.id else {"welcome": {"revision": 99}}
            answer = pb.ServerFrame(slots=[0], call_ids=[frame.call.id], **body)
            yield pb.ServerBatch(frames=[news, answer]).SerializeToString()

    method = grpc.stream_stream_rpc_method_handler(session, pb.ClientBatch.FromString)
    with ThreadPoolExecutor(1) as pool:
        server = grpc.server(
            pool, [grpc.method_handlers_generic_handler(SERVICE, {"Session": method})]
        )
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            with coordsvc_client.connect_sync(f"127.0.0.1:{port}", job="job", observer=True) as us:
                us.kv.set("key", b"")
        finally:
            server.stop(None).wait()


def test_health_and_reflection(shared):
    with grpc.insecure_channel(shared.address, [("grpc.enable_http_proxy", 0)]) as channel:
        for service in ("", SERVICE):
            health = health_pb2_grpc.HealthStub(channel).Check(
                health_pb2.HealthCheckRequest(service=service)
            )
            assert health.status == health_pb2.HealthCheckResponse.SERVING
        questions = [
            reflection_pb2.ServerReflectionRequest(list_services=""),
            reflection_pb2.ServerReflectionRequest(file_containing_symbol=SERVICE),
        ]
        stub = reflection_pb2_grpc.ServerReflectionStub(channel)
        listing, file = stub.ServerReflectionInfo(iter(questions))
    assert SERVICE in [each.name for each in listing.list_services_response.service]
    (proto,) = file.file_descriptor_response.file_descriptor_proto
    assert descriptor_pb2.FileDescriptorProto.FromString(proto).package == "coordsvc.v1"


def test_sigterm_stops_it_cleanly_while_clients_wait(serve, open_stream):
    coordinator = serve()
    stream = open_stream(coordinator)
    stream.join([0], 2)
    stream.send(call(0, 1, begin_loop={}))
    coordinator.await_task(0, waiting_at="begin_loop")
    coordinator.process.signal(signal.SIGTERM)
    coordinator.process.succeeds()
    said = [line.split(maxsplit=3)[3] for line in coordinator.process.err.splitlines()]
    assert said[2:] == ["job 'job': task 0 joined as incarnation 1", "stopped"]
