"""Who may connect to a worker."""

import os
import socket
from contextlib import ExitStack, closing
from queue import SimpleQueue

import pytest

from coordsvc_client.jax import StepAborted, _trainer
from coordsvc_client.jax._links import Patience
from coordsvc_client.jax._port import DataPort, Purpose
from tests.processes.harness import PATIENCE
from tests.processes.training.team import ZERO, count_shards, counted

PATIENT = Patience(PATIENCE, lambda: None)
ROUND = 5


@pytest.fixture
def port():
    with ExitStack() as stack:
        yield lambda task_id, secret=b"secret": stack.enter_context(
            closing(DataPort("127.0.0.1", task_id, secret))
        )


@pytest.fixture
def listener(port):
    """Task 0, which expects task 1 for the ring."""
    opened = port(0)
    opened.taken = SimpleQueue()
    opened.open_for(ROUND, lambda *who: opened.taken.put if who == (Purpose.RING, 1) else None)
    return opened


def assert_serves(listener, caller):
    with closing(caller.dial(listener.endpoint, Purpose.RING, ROUND, PATIENT)) as link:
        link.send(b"hello", PATIENT)
        with closing(listener.taken.get(timeout=PATIENCE)) as taken:
            assert taken.receive(5, PATIENT) == b"hello"
    assert listener.taken.empty()


def test_only_the_expected_peer_with_the_secret_gets_in_and_only_in_this_round(listener, port):
    peer, there = port(1), listener.endpoint
    for caller, endpoint, purpose, number in [
        (port(1, b"guess"), there, Purpose.RING, ROUND),
        (peer, there, Purpose.RING, ROUND - 1),
        (peer, there, Purpose.RING, ROUND + 1),
        (peer, there, Purpose.COPY, ROUND),
        (peer, there._replace(task_id=3), Purpose.RING, ROUND),
        (port(2), there, Purpose.RING, ROUND),
    ]:
        with pytest.raises(StepAborted, match="broke"):
            caller.dial(endpoint, purpose, number, PATIENT)
    assert_serves(listener, peer)
    listener.refuse_all()
    with pytest.raises(StepAborted, match="broke"):
        peer.dial(there, Purpose.RING, ROUND, PATIENT)


def test_a_listener_without_the_secret_is_not_believed(listener, port, monkeypatch):
    sign = listener._sign
    monkeypatch.setattr(
        listener, "_sign", lambda role, said: sign(role, said) if role == b"call" else bytes(32)
    )
    with pytest.raises(StepAborted, match="lacks the job's secret"):
        port(1).dial(listener.endpoint, Purpose.RING, ROUND, PATIENT)
    listener.taken.get(timeout=PATIENCE).close()


def test_noise_and_idle_connections_keep_no_peer_out(listener, port):
    with ExitStack() as stack:
        strangers = [
            stack.enter_context(socket.create_connection(listener.endpoint[1:], PATIENCE))
            for _ in range(200)
        ]
        for size, stranger in enumerate(strangers[100:]):
            stranger.sendall(os.urandom(size))
        assert_serves(listener, port(1))
        assert strangers[0].recv(100).startswith(b"coordsvc data 1\n")
        assert strangers[0].recv(100) == b"", "the oldest stranger has been pushed out"


@pytest.mark.parametrize(("variable", "host"), [("", "127.0.0.1"), (" 127.0.0.9 ", "127.0.0.9")])
async def test_it_listens_where_the_coordinator_is_reached_or_it_is_told(
    team, monkeypatch, variable, host
):
    opened = []

    def noting(*arguments):
        opened.append(DataPort(*arguments))
        return opened[-1]

    monkeypatch.setattr(_trainer, "DataPort", noting)
    monkeypatch.setenv("COORDSVC_DATA_HOST", variable)
    assert await team(2).run(ZERO, count_shards, 1) == [counted(1)] * 2
    assert [each.endpoint.host for each in opened] == [host] * 2
