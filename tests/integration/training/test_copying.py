"""A joiner gets the state from a live worker."""

import asyncio
import re
import threading
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from coordsvc_client import CoordinationError, InvalidRequest, JobFinished
from coordsvc_client.jax import StepAborted
from coordsvc_client.jax._lockstep.joining import providers
from coordsvc_client.jax._mesh import copy
from tests.integration.training.states import assorted
from tests.integration.training.team import ZERO, bits, count_shards, counted, task_of
from tests.support.harness import PATIENCE


async def unchanged(state, step):
    return state


@pytest.mark.parametrize(("source_devices", "joiner_devices"), [(8, 2), (1, 8)])
async def test_any_pytree_arrives_exactly_on_the_joiner_s_own_devices(
    team, source_devices, joiner_devices
):
    job, theirs, own = team(2), assorted(7, source_devices), assorted(0, joiner_devices)
    _, copied = await asyncio.gather(
        job.start(0, theirs, unchanged, 1), job.start(1, own, unchanged, 1)
    )
    assert bits(copied) == bits(theirs) != bits(own)
    assert jax.tree.structure(copied) == jax.tree.structure(own)
    for got, like in zip(jax.tree.leaves(copied), jax.tree.leaves(own), strict=True):
        if isinstance(like, jax.Array):
            assert (got.sharding, got.committed) == (like.sharding, like.committed)


async def test_a_joiner_takes_arrays_where_its_initial_state_has_python_or_numpy_values(team):
    job, joiners = team(1, max_tasks=2), []
    initial = {"step": 0, "weights": np.zeros(2)}
    advance = jax.jit(lambda state: jax.tree.map(lambda leaf: leaf + 1, state))

    async def step_fn(state, step):
        if step.index == 1:
            joiners.append(job.start(1, initial, step_fn, 3))
            await job.until_waiting(1)
        return advance(state)

    [final] = await job.run(initial, step_fn, 3)
    assert bits(await joiners[0]) == bits(final)
    assert advance._cache_size() <= 2, "the joiner's state made the step compile again"


@pytest.mark.parametrize(
    ("own", "complaint"),
    [
        ({"a": {"w": jnp.zeros(3)}}, "'a.w' is float32[2] in the job's state, but float32[3] in"),
        ({"a": {"w": jnp.zeros(2, "int32")}}, "'a.w' is float32[2] in the job's state, but int32"),
        ({"a": {"w": jax.random.key(0)}}, "but key<threefry2x32>[] in this worker's state"),
        ({"a": {"v": jnp.zeros(2)}}, "the job's state has the leaf 'a.w', and this worker's"),
        ({"a": {"w": jnp.zeros(2)}, "b": [0]}, "this worker's state has the leaf 'b.0', and the"),
    ],
)
async def test_a_state_that_does_not_fit_fails_the_joiner_and_names_the_leaf(team, own, complaint):
    job = team(2)
    source = job.start(0, {"a": {"w": jnp.ones(2)}}, unchanged, 2)
    with pytest.raises(InvalidRequest, match=re.escape(complaint)):
        await job.start(1, own, unchanged, 2)
    assert (await source)["a"]["w"].tolist() == [1, 1]


def test_joiners_spread_over_the_sources_and_then_over_each_other():
    assert [providers(each, [1, 4, 6], [0, 2, 9]) for each in (0, 2, 9)] == [
        [1, 4, 6],
        [4, 6, 1],
        [6, 1, 4],
    ]
    joiners = list(range(1, 64))
    asked = {each: providers(each, [0], joiners) for each in joiners}
    assert all(order[0] < each and order[-1] == 0 for each, order in asked.items())
    assert max(Counter(order[0] for order in asked.values()).values()) == 6


@pytest.mark.parametrize("fault", ["hangs up", "freezes and is excluded"])
async def test_a_joiner_moves_on_when_its_source_fails_in_mid_copy(team, monkeypatch, cli, fault):
    job, joiners, struck, send_state = team(2, max_tasks=3), [], [], copy.send_state
    thawed = threading.Event()

    def faulty(link, state, patience):
        if link.peer != "task 2" or struck:
            return send_state(link, state, patience)
        struck.append(state.step)
        link.send(b"\0\0", patience)
        if fault != "hangs up":
            cli("exclude", job.job, 0, "--address", job.coordinator.address).succeeds()
            thawed.wait(PATIENCE * 2)
        raise StepAborted("struck")

    async def step_fn(state, step):
        if (task_of(step), step.index) == (0, 1):
            joiners.append(job.start(2, np.int64(99), step_fn, 3))
            await job.until_waiting(2)
        return await count_shards(state, step)

    monkeypatch.setattr(copy, "send_state", faulty)
    _, second = job.start_all(ZERO, step_fn, 3)
    assert await second == await joiners[0] == counted(3)
    thawed.set()
    assert struck == [2]


async def test_a_joiner_without_the_state_never_becomes_a_source(team, monkeypatch):
    job, joiners = team(1, max_tasks=2), []

    async def step_fn(state, step):
        if task_of(step) == 0 and step.index == 1 and not joiners:
            joiners.append(job.start(1, ZERO, step_fn, 4))
            await job.until_waiting(1)
            monkeypatch.setattr(copy, "send_state", lambda *_: None)
        if task_of(step) == 0 and step.index == 2 and len(joiners) == 1:
            joiners.append(None)
            raise ZeroDivisionError
        return await count_shards(state, step)

    with pytest.raises(ZeroDivisionError):
        await job.run(ZERO, step_fn, 4)
    monkeypatch.undo()
    again = job.start(0, ZERO, step_fn, 4)
    assert await joiners[0] == await again == counted(4)


async def test_a_joiner_that_reaches_nobody_fails_and_the_job_goes_on(team, monkeypatch):
    monkeypatch.setattr(copy, "send_state", lambda *_: None)
    job = team(2)

    async def step_fn(state, step):
        while not joiner.done() and step.world_size == 1:
            if (await job.status()).tasks[1].waiting_at:
                raise StepAborted("to let it in again")
        return await count_shards(state, step)

    source, joiner = job.start_all(ZERO, step_fn, 1)
    with pytest.raises(CoordinationError, match=r"5 times in a row .* data_host") as caught:
        await joiner
    assert not isinstance(caught.value, JobFinished)
    assert await source == counted(1)
