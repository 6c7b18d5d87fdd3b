"""Links between workers, which outlive rounds and need no coordinator."""

import asyncio
import socket
import struct
from contextlib import ExitStack, closing

import pytest

from coordsvc_client.jax import StepAborted
from coordsvc_client.jax._mesh import mesh as _mesh
from coordsvc_client.jax._mesh.links import WaitLimit
from coordsvc_client.jax._mesh.mesh import Mesh
from coordsvc_client.jax._mesh.port import DataPort, Purpose
from tests.integration.training.team import ZERO, count_shards, counted
from tests.support.harness import PATIENCE

PATIENT = WaitLimit(PATIENCE)


@pytest.fixture(params=[False, True], ids=["plain", "TLS"])
def pair(request):
    with ExitStack() as stack:
        ports = (DataPort("127.0.0.1", at, b"secret", encrypted=request.param) for at in range(2))
        yield [stack.enter_context(closing(Mesh(each))) for each in ports]


def test_a_task_that_is_in_no_round_tests_the_path_both_ways(pair):
    ours, theirs = pair
    assert ours.unreachable([theirs.port.endpoint], PATIENT, both_ways=True) == {}
    ours.port.serve(Purpose.PING, None)
    assert ours.unreachable([theirs.port.endpoint], PATIENT) == {}
    found = ours.unreachable([theirs.port.endpoint], PATIENT, both_ways=True)
    assert found == {1: f"task 1 cannot connect to {ours.port.endpoint}"}


@pytest.mark.parametrize("host", [b"localhost", b"\xff", b""])
def test_a_call_back_goes_only_to_an_address(pair, host):
    ours, theirs = pair
    with closing(ours._dial(theirs.port.endpoint, Purpose.CALL_BACK, 0, PATIENT)) as link:
        link.send(_mesh._CALL_BACK_TO.pack(host, ours.port.endpoint.port, b""), PATIENT)
        with pytest.raises(StepAborted, match="broke"):
            link.receive(1, PATIENT)
    assert ours.unreachable([theirs.port.endpoint], PATIENT, both_ways=True) == {}


@pytest.mark.parametrize("reset", [False, True])
def test_bytes_that_came_before_a_link_s_end_are_counted(pair, reset):
    ours, theirs = pair
    theirs.expect(0, Purpose.RING, 1)
    ours.connect(theirs.port.endpoint, Purpose.RING, 1, PATIENT)
    outgoing, incoming = ours.link_to(1, Purpose.RING), theirs.link_from(0, Purpose.RING)
    outgoing.send(bytes(1000), PATIENT)
    outgoing.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", reset, 0))
    ours.drop(Purpose.RING)
    with pytest.raises(StepAborted, match="broke"):
        incoming.receive(2000, PATIENT)
    assert (outgoing.sent, incoming.received, incoming.failed) == (1000, 1000, True)


async def test_a_join_makes_only_the_joiner_s_links(team, monkeypatch):
    job, dialled, dial = team(3, max_tasks=4), [], DataPort.dial

    def recorded(port, peer, purpose, *arguments):
        dialled.extend([(port.endpoint.task_id, peer.task_id)] * (purpose is Purpose.RING))
        return dial(port, peer, purpose, *arguments)

    async def step_fn(state, step):
        if (step.rank, step.index) == (0, 1):
            workers.append(job.start(3, ZERO, step_fn, 5))
            await job.until_waiting(3)
        return await count_shards(state, step)

    monkeypatch.setattr(DataPort, "dial", recorded)
    workers = job.start_all(ZERO, step_fn, 5)
    await workers[0]
    assert await asyncio.gather(*workers) == [counted(5)] * 4
    assert sorted(dialled) == [(0, 1), (1, 2), (2, 0), (2, 3), (3, 0)]
