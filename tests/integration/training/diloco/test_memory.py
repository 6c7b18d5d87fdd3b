"""What the devices hold, as a multiple of the parameters. Each test has its own size of array."""

import asyncio
import gc

import jax
import jax.numpy as jnp
import pytest

from coordsvc_client.jax import train_diloco
from coordsvc_client.jax._diloco.parking import Parked
from coordsvc_client.jax._mesh.follower import Follower
from tests.integration.training.diloco.support import run
from tests.integration.training.team import task_of, until

LEAVES = 4


def step_fn(params, moments):
    return jax.tree.map(lambda x: x - 1, (params, moments))


donating = jax.jit(step_fn, donate_argnums=(0, 1))


def state_of(size):
    params, *moments = ([jnp.zeros(size) + at for at in range(LEAVES)] for _ in range(3))
    return params, moments


def held(size):
    gc.collect()
    arrays = (each for each in jax.live_arrays() if each.shape == (size,))
    return len({each.unsafe_buffer_pointer() for each in arrays}) / LEAVES


@pytest.mark.parametrize(("size", "update"), [(1001, donating), (1002, jax.jit(step_fn))])
async def test_a_member_holds_two_more_copies_and_a_few_of_one_fragment(team, size, update):
    seen, given = [], [state_of(size)]

    async def inner_fn(params, moments, step):
        await asyncio.sleep(0.02 * (step.index % 4 > 0))  # The average may end meanwhile.
        seen.append(held(size))
        return update(params, moments)

    job = team(1)
    job.train = lambda client, _, *rest, **options: train_diloco(
        client, given[0][0], given.pop()[1], *rest, **options
    )
    await job.start(0, None, inner_fn, 8, sync_every=16, fragments=4, delay=3)
    assert min(seen) == 5
    assert max(seen) <= 5 + 3 / 4


async def test_every_member_donates_the_parameters_that_it_was_given(team):
    states = [state_of(1003), state_of(1003)]
    await run(team(2), lambda x, y, step: donating(x, y), 2, states[:].pop, sync_every=2)
    assert all(each.is_deleted() for each in jax.tree.leaves(states))


async def test_a_joiner_holds_no_more_than_a_member(team, monkeypatch):
    size, job, on_devices = 1004, team(1, max_tasks=2), Parked.on_devices
    rehearsals, before_uploads, has_joined = [], [], asyncio.Event()

    def noting(parked):
        before_uploads.append(held(size))
        return on_devices(parked)

    async def inner_fn(params, moments, step):
        if step.replaying:
            await until(lambda: followers and followers[0]._copy.done())
            rehearsals.append(held(size))
        elif task_of(step):
            has_joined.set()
        elif not has_joined.is_set():
            await asyncio.sleep(0.05 if step.index < 150 else 1)
        return donating(params, moments)

    followers, init = [], Follower.__init__
    monkeypatch.setattr(
        Follower, "__init__", lambda x, *rest: followers.append(x) or init(x, *rest)
    )
    monkeypatch.setattr(Parked, "on_devices", noting)
    options = {"sync_every": 20, "fragments": 4}
    member = job.start(0, state_of(size), inner_fn, 200, **options)
    await until(lambda: 0 in job.clients)
    await until(lambda: has_begun(job))
    await asyncio.gather(member, job.start(1, state_of(size), inner_fn, 200, **options))
    # The member's count is in these too, with what it has of one fragment.
    assert 10 <= min(rehearsals) <= max(rehearsals) < 11.5
    assert before_uploads[1] < 6.5


async def has_begun(job):
    return (await job.status()).step
