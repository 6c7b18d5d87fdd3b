"""Who may connect to a worker."""

import asyncio
import os
import socket
from contextlib import ExitStack, closing
from queue import SimpleQueue

import pytest

from coordsvc_client import CoordinationError
from coordsvc_client.jax import StepAborted, _peers
from coordsvc_client.jax._links import Patience
from coordsvc_client.jax._port import DataPort, Purpose
from tests.processes.harness import NEVER, PATIENCE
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

    monkeypatch.setattr(_peers, "DataPort", noting)
    monkeypatch.setenv("COORDSVC_DATA_HOST", variable)
    assert await team(2).run(ZERO, count_shards, 1) == [counted(1)] * 2
    assert [each.endpoint.host for each in opened] == [host] * 2


@pytest.fixture
def refuse(monkeypatch):
    """Has the calls that `chosen(caller, callee)` picks go to a closed port."""
    dial = DataPort.dial

    def install(chosen):
        def diverted(self, peer, *arguments):
            if chosen(self.endpoint.task_id, peer.task_id):
                peer = peer._replace(port=closed.getsockname()[1])
            return dial(self, peer, *arguments)

        monkeypatch.setattr(DataPort, "dial", diverted)

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield install


async def test_a_joiner_that_cannot_be_called_fails_and_the_job_goes_on(team, refuse):
    job = team(2, max_tasks=3)
    refuse(lambda caller, callee: callee == 2)

    async def step_fn(state, step):
        while step.rank == 0 and not joiner.done():
            if (task := (await job.status()).tasks.get(2)) and task.waiting_at:
                raise StepAborted("to let it in")
        return await count_shards(state, step)

    members, joiner = job.start_all(ZERO, step_fn, 1), job.start(2, ZERO, step_fn, 1)
    with pytest.raises(CoordinationError, match=r"cannot connect to task 2 at .* data_host"):
        await joiner
    assert await asyncio.gather(*members) == [counted(1)] * 2


async def test_one_refused_call_between_members_costs_one_retry_and_no_timeout(team, refuse):
    job, refusals = team(3), []
    refuse(lambda caller, callee: refusals == ["armed"] and not refusals.append(callee))

    async def step_fn(state, step):
        if (step.rank, step.index) == (0, 1) and not refusals:
            refusals.append("armed")
            raise StepAborted("to have the ring made again")
        return await count_shards(state, step)

    assert await job.run(ZERO, step_fn, 2, step_timeout=NEVER) == [counted(2)] * 3
    assert (len(refusals), (await job.status()).round) == (2, 5)
