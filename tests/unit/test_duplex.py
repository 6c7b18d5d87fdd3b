"""Both ways of driving a gRPC stream must behave alike, on a real server."""

import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from queue import SimpleQueue

import grpc
import pytest

from coordsvc_client._session import duplex
from coordsvc_client._session.state import Session
from coordsvc_client._session.stream import Stream
from coordsvc_proto import messages as m
from coordsvc_proto import wire
from coordsvc_proto.net.address import Address
from coordsvc_proto.net.channel import open_channel, start_grpc
from coordsvc_proto.net.credentials import Credentials
from tests.support.harness import NEVER, PATIENCE, eventually

RELEASE = tuple(map(int, grpc.__version__.split(".")[:2]))


def echo(messages, context):
    for message in messages:
        if message == b"refuse":
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "not you, Zoë")
        if message == b"end":
            return
        yield dict(context.invocation_metadata())["who"].encode() if message == b"who" else message


def senders():
    return {each for each in threading.enumerate() if each.name == "coordsvc-stream"}


@pytest.fixture
def server():
    start_grpc()
    with ThreadPoolExecutor(2) as threads:
        server = grpc.server(threads, options=[("grpc.max_receive_message_length", -1)])
        methods = {"Echo": grpc.stream_stream_rpc_method_handler(echo)}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("test", methods)])
        server.address = Address("127.0.0.1", server.add_insecure_port("127.0.0.1:0"))
        server.start()
        yield server
        server.stop(None).wait()


@pytest.fixture(params=["_DirectCall", "_PublicCall"])
def calling(request, server, monkeypatch):
    if request.param == "_PublicCall":
        monkeypatch.setattr(duplex, "NEWEST_TRIED", (RELEASE[0], RELEASE[1] - 1))
    elif RELEASE > duplex.NEWEST_TRIED:
        pytest.skip("this grpcio is newer than NEWEST_TRIED")

    @contextmanager
    def calling(*messages):
        queue, earlier = SimpleQueue(), senders()
        for message in messages:
            queue.put(message)
        with open_channel(server.address, server.address, None) as channel:
            call = duplex.open_duplex(channel, "/test/Echo", iter(queue.get, None), [("who", "I")])
            assert type(call).__name__ == request.param
            yield call
        queue.put(None)
        call.cancel()  # A watchdog may be late.
        eventually(lambda: senders() <= earlier)

    return calling


def test_messages_keep_their_order_and_all_come_before_the_end(calling):
    sent, got = [b"", bytes(8 << 20), *(b"%d" % each for each in range(200))], []
    with calling(*sent, b"who", b"end") as call:
        assert call.run(lambda message: got.append(message) is None) == duplex.ENDED
    assert got == [*sent, b"I"]


def test_a_refusal_gives_its_status(calling):
    with calling(b"refuse") as call:
        assert call.run(bool) == (grpc.StatusCode.UNAUTHENTICATED, "not you, Zoë")


def test_the_reader_may_stop_while_the_sender_is_busy(calling):
    with calling(*[bytes(1 << 20)] * 50) as call:
        assert call.run(lambda _: False) == duplex.ENDED


def test_the_reader_may_raise(calling):
    with calling(b"one", b"two") as call, pytest.raises(ZeroDivisionError):
        call.run(lambda _: 1 / 0)


def test_another_thread_may_cancel(calling):
    with calling(b"one") as call, ThreadPoolExecutor(1) as other:
        code, _ = call.run(lambda _: bool(other.submit(call.cancel)))
    assert code is grpc.StatusCode.CANCELLED


def test_no_server(calling, server):
    server.stop(None).wait()
    with calling(b"one") as call:
        assert call.run(bool)[0] is grpc.StatusCode.UNAVAILABLE


def hello_to(address):
    session = Session(m.Hello("job", 0, bytes(16)), time.monotonic)
    return Stream(session, address, open_channel(address, address, None), Credentials())


def test_a_silent_address_is_given_up_soon():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        code, _ = hello_to(Address(*silent.getsockname())).run(0.1, NEVER, lambda: None)
    assert code is grpc.StatusCode.CANCELLED


@pytest.mark.skipif(RELEASE > duplex.NEWEST_TRIED, reason="the public API cannot tell")
def test_a_busy_coordinator_is_waited_for(server, monkeypatch):
    reached, overdue = threading.Event(), threading.Event()

    def welcome_late(batches, context):
        next(batches)
        reached.set()
        overdue.wait(PATIENCE)
        yield wire.batch_entry(wire.serialize(m.ServerFrame((0,), (0,), m.Welcome("uid", 1))))

    methods = {"Session": grpc.stream_stream_rpc_method_handler(welcome_late)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(wire.SERVICE, methods)])
    stream = hello_to(server.address)
    assert reached.wait(PATIENCE)
    assert stream._call.is_connected()
    monkeypatch.setattr(stream._call, "is_connected", lambda: overdue.set() is None)
    assert stream.run(0, NEVER, lambda: None) == duplex.ENDED
    assert stream.welcomed
