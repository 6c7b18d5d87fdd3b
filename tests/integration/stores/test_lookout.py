"""A client between coordinators of which none leads."""

import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from coordsvc_client import InvalidRequest, connect_sync
from coordsvc_proto import wire
from coordsvc_proto.net import backoff
from coordsvc_proto.net.channel import HEALTH
from coordsvc_proto.net.failover import _NOT_SERVING, _SERVING
from tests.support.harness import PATIENCE


@pytest.fixture
def stand_in(request):
    def start(session, watch):
        server = grpc.server(ThreadPoolExecutor(4))
        for service, name, method in ((wire.SERVICE, "Session", session), (HEALTH, "Watch", watch)):
            methods = {name: grpc.stream_stream_rpc_method_handler(method)}
            server.add_generic_rpc_handlers(
                [grpc.method_handlers_generic_handler(service, methods)]
            )
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        request.addfinalizer(lambda: server.stop(None).wait())
        return f"127.0.0.1:{port}"

    return start


def test_a_takeover_ends_an_attempt_at_a_silent_coordinator(stand_in, monkeypatch):
    monkeypatch.setattr(backoff, "_FIRST_ATTEMPT", PATIENCE)
    is_stuck, has_taken_over = threading.Event(), threading.Event()

    def say_nothing(requests, _):
        is_stuck.set()
        list(requests)
        yield from ()

    def session(_, context):
        if has_taken_over.is_set():
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "it found the leader")
        context.abort(grpc.StatusCode.UNAVAILABLE, "standing by")

    def watch(*_):
        yield _NOT_SERVING
        is_stuck.wait(PATIENCE)
        has_taken_over.set()
        yield _SERVING

    def no_news(*_):
        yield from ()

    both = f"{stand_in(session, watch)},{stand_in(say_nothing, no_news)}"
    with pytest.raises(InvalidRequest, match="it found the leader"):
        connect_sync(both, job="job", observer=True, connect_timeout=PATIENCE).__enter__()
