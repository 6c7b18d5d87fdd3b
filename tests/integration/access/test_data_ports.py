"""TLS between workers."""

import asyncio
from contextlib import ExitStack, closing
from queue import SimpleQueue

import numpy as np
import pytest

from coordsvc_client import connect
from coordsvc_client.jax import StepAborted, train, train_diloco
from coordsvc_client.jax._mesh import tls as _tls
from coordsvc_client.jax._mesh.links import WaitLimit
from coordsvc_client.jax._mesh.port import DataPort, Purpose
from tests.support.credentials import flags
from tests.support.harness import PATIENCE, Proxy

PATIENT = WaitLimit(PATIENCE)


@pytest.fixture
def ports():
    with ExitStack() as stack:
        listener, caller, guesser, plain = (
            stack.enter_context(closing(DataPort("127.0.0.1", task, secret, encrypted=encrypted)))
            for task, secret, encrypted in [
                (0, b"a", True),
                (1, b"a", True),
                (1, b"b", True),
                (1, b"a", False),
            ]
        )
        listener.taken = SimpleQueue()
        listener.serve(Purpose.RING, lambda *_: listener.taken.put)
        yield listener, caller, guesser, plain


def test_a_tap_on_the_wire_sees_nothing(ports):
    listener, caller, *_ = ports
    seen = bytearray()
    with closing(Proxy(f"127.0.0.1:{listener.endpoint.port}", seen.extend)) as tap:
        there = listener.endpoint._replace(port=int(tap.address.rpartition(":")[2]))
        with closing(caller.dial(there, Purpose.RING, 1, PATIENT)) as link:
            link.send(b"the weights" * 100, PATIENT)
            with closing(listener.taken.get(timeout=PATIENCE)) as taken:
                assert taken.receive(1100, PATIENT) == b"the weights" * 100
    assert len(seen) > 1100
    assert b"weights" not in seen
    assert b"coordsvc data" not in seen


def test_both_ends_must_be_who_the_coordinator_said(ports):
    listener, caller, guesser, plain = ports
    impostor = listener.endpoint._replace(fingerprint=caller.endpoint.fingerprint)
    for who, endpoint, said in [
        (caller, impostor, "has another certificate"),
        (guesser, listener.endpoint, "broke"),
        (plain, listener.endpoint, "give it to all or none"),
        (caller, plain.endpoint._replace(fingerprint="00"), "TLS with task 1 .* failed"),
    ]:
        with pytest.raises(StepAborted, match=said):
            who.dial(endpoint, Purpose.RING, 1, PATIENT)
    assert listener.taken.empty()


@pytest.mark.parametrize("size", [10, 3_000_000])
async def test_train_sums_and_copies_over_tls(serve, pki, monkeypatch, size):
    coordinator, calls, call = serve(*flags(pki.good, mutual=False)), [], _tls.call
    monkeypatch.setattr(_tls, "call", lambda *arguments: calls.append(1) or call(*arguments))

    async def step_fn(state, step):
        return state + await step.sum(np.arange(size, dtype=np.int32) * (step.rank + 1))

    async def work(task_id):
        identity = {"job": "job", "task_id": task_id, "num_tasks": 3}
        async with connect(coordinator.address, **identity, tls=pki.ca) as client:
            return await train(client, np.full(size, task_id, np.int32), step_fn, 3)

    for final in await asyncio.gather(*map(work, range(3))):
        np.testing.assert_array_equal(final, np.arange(size) * 18)
    assert len(calls) == 3 + 2, "the ring, and two copies"


async def test_train_diloco_averages_over_tls_with_no_retry(serve, pki, caplog):
    coordinator = serve(*flags(pki.good, mutual=False))

    async def inner_fn(params, local_state, step):
        await asyncio.sleep(0.06)  # Long enough for a look at whether a peer has hung up.
        return params - step.rank, local_state

    async def work(task_id):
        identity = {"job": "job", "task_id": task_id, "num_tasks": 3}
        async with connect(coordinator.address, **identity, tls=pki.ca) as client:
            params = np.zeros(300_000, np.float32)
            return await train_diloco(client, params, None, inner_fn, 2, sync_every=2, delay=1)

    np.testing.assert_allclose(await asyncio.gather(*map(work, range(3))), -0.7 * 1.9, rtol=1e-6)
    assert "a new round" not in caplog.text
