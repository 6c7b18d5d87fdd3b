"""Who may connect to a worker, and what it does with what they send."""

import json
import os
import socket
import struct
import tracemalloc
from contextlib import ExitStack, closing
from queue import SimpleQueue

import jax.numpy as jnp
import numpy as np
import pytest

from coordsvc_client import InvalidRequest
from coordsvc_client.jax import StepAborted
from coordsvc_client.jax._arrays.snapshot import Snapshot
from coordsvc_client.jax._checkpoint.format.manifest import Manifest
from coordsvc_client.jax._errors import Damaged
from coordsvc_client.jax._executor import spawn
from coordsvc_client.jax._lockstep import plane
from coordsvc_client.jax._mesh import copy as _copy
from coordsvc_client.jax._mesh.copy import receive_state, send_state
from coordsvc_client.jax._mesh.links import WaitLimit
from coordsvc_client.jax._mesh.port import DataPort, Purpose
from tests.integration.training.team import ZERO, count_shards, counted
from tests.support.harness import PATIENCE

PATIENT = WaitLimit(PATIENCE)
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
    opened.serve(Purpose.RING, lambda *who: opened.taken.put if who == (1, ROUND) else None)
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
    listener.serve(Purpose.RING, None)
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
            stack.enter_context(socket.create_connection(listener.endpoint[1:3], PATIENCE))
            for _ in range(200)
        ]
        for size, stranger in enumerate(strangers[100:]):
            stranger.sendall(os.urandom(size))
        assert_serves(listener, port(1))
        assert strangers[0].recv(100).startswith(b"coordsvc data 2\n")
        assert strangers[0].recv(100) == b"", "the oldest stranger has been pushed out"


def test_a_joiner_gets_one_copy_from_a_member_in_a_round(port):
    source, state = port(0), Snapshot.of(3, 7)
    offer = _copy.Offer((1, 2), ROUND, PATIENCE)
    source.serve(Purpose.COPY, offer.admit)
    offer.give(state)
    for joiner in (port(1), port(2)):
        with closing(joiner.dial(source.endpoint, Purpose.COPY, ROUND, PATIENT)) as link:
            assert receive_state(link, 7, Snapshot.of(0, 0), PATIENT) == state
        with pytest.raises(StepAborted, match="broke"):
            joiner.dial(source.endpoint, Purpose.COPY, ROUND, PATIENT).close()


@pytest.fixture
def copy_from(listener, port):
    """What a joiner that holds a Python number makes of what `send(link)` sends."""

    def copy(send):
        def work():
            with closing(listener.taken.get(timeout=PATIENCE)) as link:
                send(link)

        sending = spawn("sending", work)
        with closing(port(1).dial(listener.endpoint, Purpose.RING, ROUND, PATIENT)) as link:
            try:
                return receive_state(link, 7, Snapshot.of(0, 0), PATIENT).tree()
            finally:
                sending.result()

    return copy


def described(text, data=b""):
    return lambda link: link.send(struct.pack("!I", len(text)) + text + data, PATIENT)


def one_leaf(**fields):
    leaf = {"name": "root", "kind": "numpy", "dtype": "int8", "shape": [], "detail": "", **fields}
    return json.dumps({"step": 7, "leaves": [leaf]}).encode()


def test_a_description_takes_memory_only_as_it_arrives(copy_from):
    tracemalloc.start()
    try:
        with pytest.raises(StepAborted, match="broke"):
            copy_from(lambda link: link.send(struct.pack("!I", 1 << 27) + b"{", PATIENT))
        assert tracemalloc.get_traced_memory()[1] < 1 << 24
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "value", [(12345 << 10_000_000) + 1, np.timedelta64(3, "ms")], ids=["long", "time"]
)
def test_an_unusual_value_is_not_taken_for_damage(copy_from, value):
    assert copy_from(lambda link: send_state(link, Snapshot.of(value, 7), PATIENT)) == value


DAMAGED = {
    "no JSON": b"{",
    "no UTF-8": b'"\xff"',
    "too deep": b"[" * 20_000,
    "too many digits": b"9" * 5000,
    "no object": b"[]",
    "no leaves": b'{"step": 7}',
    "leaves that are no list": b'{"step": 7, "leaves": 1}',
    "a leaf with no fields": b'{"step": 7, "leaves": [{}]}',
    "a name that is no text": one_leaf(name=[]),
    "an unknown kind": one_leaf(kind="numpy?"),
    "an item of a gigabyte": one_leaf(dtype="V1000000000"),
    "an item that is an array": one_leaf(dtype="(999,999)u1"),
    "pointers": one_leaf(dtype="object"),
    "an unknown dtype": one_leaf(dtype="float7"),
    "a dtype that JAX lacks": one_leaf(kind="jax", dtype="timedelta64"),
    "a size that is no integer": one_leaf(shape=[1.0]),
    "a negative size": one_leaf(shape=[-1]),
    "an unknown Python type": one_leaf(kind="python", dtype="list"),
    "a number that is none": one_leaf(kind="python", dtype="int", detail="zz"),
    "a float too large": one_leaf(kind="python", dtype="float", detail="0x1p9999"),
}


@pytest.mark.parametrize("damage", DAMAGED)
def test_a_damaged_description_aborts_the_copy(copy_from, damage):
    assert copy_from(described(one_leaf(), b"\5")) == 5
    with pytest.raises(StepAborted, match=r"task 0 at .* sent a damaged description"):
        copy_from(described(DAMAGED[damage]))


def test_a_dtype_that_this_jax_cannot_hold_is_named(copy_from):
    outcomes = set()
    for dtype in filter(lambda name: hasattr(jnp, name), map(str, np.sctypeDict)):
        try:
            copied = copy_from(described(one_leaf(kind="jax", dtype=dtype), bytes(16)))
            outcomes.add(copied.dtype.name == dtype)
        except InvalidRequest as error:
            outcomes.add(f"the leaf 'root' is {dtype}[], which JAX" in str(error))
        except StepAborted as error:  # Another name for a dtype, such as "double".
            outcomes.add("damaged description" in str(error))
    assert outcomes == {True}


def test_the_same_description_in_a_checkpoint_makes_it_damaged():
    contents = {**json.loads(one_leaf(dtype="object")), "arrays": {}}
    with pytest.raises(Damaged, match="leaf number 0 describes no value"):
        Manifest._of(contents)


async def test_a_joiner_that_is_sent_nonsense_asks_the_next_source(team, monkeypatch):
    job, joiners, struck = team(2, max_tasks=3), [], []

    def faulty(link, state, patience):
        if link.peer != "task 2" or struck:
            return send_state(link, state, patience)
        struck.append(state.step)
        return described(b"nonsense")(link)

    async def step_fn(state, step):
        if (step.rank, step.index) == (0, 1):
            joiners.append(job.start(2, ZERO, step_fn, 3))
            await job.until_waiting(2)
        return await count_shards(state, step)

    monkeypatch.setattr(_copy, "send_state", faulty)
    assert [*await job.run(ZERO, step_fn, 3), await joiners[0]] == [counted(3)] * 3
    assert struck == [2]


@pytest.mark.parametrize(("variable", "host"), [("", "127.0.0.1"), (" 127.0.0.9 ", "127.0.0.9")])
async def test_it_listens_where_the_coordinator_is_reached_or_it_is_told(
    team, monkeypatch, variable, host
):
    opened = []

    def noting(*arguments, **options):
        opened.append(DataPort(*arguments, **options))
        return opened[-1]

    monkeypatch.setattr(plane, "DataPort", noting)
    monkeypatch.setenv("COORDSVC_DATA_HOST", variable)
    assert await team(2).run(ZERO, count_shards, 1) == [counted(1)] * 2
    assert [each.endpoint.host for each in opened] == [host] * 2
