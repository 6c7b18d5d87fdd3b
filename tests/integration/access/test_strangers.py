"""Connections that never authenticate."""

import selectors
import socket
import ssl
from contextlib import ExitStack, suppress

import grpc
import pytest

from coordsvc_client import connect_sync
from coordsvc_proto.net.address import parse_address
from coordsvc_proto.net.channel import HEALTH
from coordsvc_proto.net.tls_diagnosis import _HTTP2_PREFACE
from tests.support.credentials import ALONE, TOKEN, flags
from tests.support.harness import NEVER, PATIENCE, Coordinator, Proxy, eventually


@pytest.fixture
def cramped(python):
    """A coordinator with few descriptors, and its own patience with strangers."""

    def start(seconds, *more):
        source = f"""
import resource, sys
from coordsvc.cli import main
from coordsvc_proto import limits
resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
limits.MAX_STRANGER_SECONDS = {seconds}
sys.exit(main())"""
        arguments = ("serve", "--listen=127.0.0.1:0", "--store=memory", *more)
        # gRPC's own pings would otherwise close the silent ones.
        patient = ("--heartbeat-timeout", NEVER, "--reconnect-grace", 0)
        return Coordinator(python("-c", source, *arguments, *patient, COORDSVC_TOKEN=TOKEN))

    return start


def await_closing(connections, count):
    with selectors.DefaultSelector() as selector:
        for each in connections:
            selector.register(each, selectors.EVENT_READ)
        while len(connections) - len(selector.get_map()) < count:
            ready = selector.select(PATIENCE)
            assert ready
            for key, _ in ready:
                with suppress(ConnectionError, ssl.SSLError):
                    if key.fileobj.recv(1 << 16):
                        continue
                selector.unregister(key.fileobj)


def test_more_of_them_than_descriptors_keep_no_worker_out(cramped):
    coordinator = cramped(NEVER)
    address = parse_address(coordinator.address, "")
    with connect_sync(coordinator.address, **ALONE, token=TOKEN) as client, ExitStack() as stack:
        client.begin_loop()
        idle = [stack.enter_context(socket.create_connection(address)) for _ in range(200)]
        for each in idle[::2]:
            each.sendall(_HTTP2_PREFACE)
        await_closing(idle, 200 - 64)
        with connect_sync(coordinator.address, job="other", observer=True, token=TOKEN) as newcomer:
            assert newcomer.kv.increment("in") == 1
        assert client.barrier("still synced").members == (0,)
    coordinator.process.expect("closing connections that have not authenticated")


def test_one_that_keeps_calling_is_closed_too_and_an_idle_worker_is_not(cramped):
    coordinator = cramped(2)
    with connect_sync(coordinator.address, **ALONE, token=TOKEN) as client, ExitStack() as stack:
        client.begin_loop()
        stack.callback((counter := Proxy(coordinator.address)).close)
        channel = stack.enter_context(
            grpc.insecure_channel(counter.address, [("grpc.enable_http_proxy", 0)])
        )

        def has_had_to_reconnect():
            with suppress(grpc.RpcError):
                channel.unary_unary(f"/{HEALTH}/Check")(b"", timeout=PATIENCE)
            return counter.connections > 1

        eventually(has_had_to_reconnect)
        assert client.barrier("still synced").members == (0,)


def test_a_tls_handshake_that_never_comes(cramped, pki):
    coordinator = cramped(1, *flags(pki.good), "--http-listen=127.0.0.1:0")
    addresses = coordinator.address, coordinator.process.expect(r"https://(\S+)/,")[1]
    with ExitStack() as stack:
        silent = [
            stack.enter_context(socket.create_connection(parse_address(each, "")))
            for each in addresses
        ]
        await_closing(silent, 2)
    coordinator.process.expect("closing connections that have not authenticated")
