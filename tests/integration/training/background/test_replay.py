"""What `step_fn` sees of a background join, and that it works with all else that `train` has."""

import asyncio
import threading
import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from coordsvc_client import InvalidRequest, connect_sync
from coordsvc_client.jax import Checkpoints, Loader, StepAborted, train_sync
from tests.integration.training.background.support import Running
from tests.integration.training.team import ZERO, bits, count_shards, counted, task_of
from tests.support.harness import PATIENCE


def compiling(run, task_id, steps):
    """That task's first replay lasts until the members have made so many more steps."""

    async def before(worker, step):
        if worker == task_id and step.replaying and len(run.replays(worker)) == 1:
            await run.steps_pass(steps)

    run.before = before


async def test_the_members_train_on_while_a_joiner_compiles(team, blocking_copies, log):
    run = Running(team(2, max_tasks=3))
    await run.begin(0, 1)
    compiling(run, 2, 10)
    run.start(2)
    await run.admitted(2)
    assert await run.finish() == [counted(run.steps)] * 3

    first, *later = replays = run.replays(2)
    assert len(later) >= 10
    assert (first.shards, {each.shards for each in later}) == (range(1), {range(0)})
    assert {(each.members, each.task) for each in replays} == {((0, 1), 0)}
    own = [each.index for each in run.calls if each.worker == 2]
    assert own == list(range(first.index, run.steps)), "each step once, replayed or not"
    assert not run.replays(0) + run.replays(1)
    assert (blocking_copies, log.text) == ([], "")


async def test_a_replay_neither_stops_the_job_nor_calls_its_hooks(team):
    logged = []

    async def step_fn(state, step):
        if step.replaying:
            step.stop()
        if step.rank == 0:
            step.after_commit(lambda _: logged.append(step.index))
        return await count_shards(state, step)

    run = Running(team(1, max_tasks=2), step_fn)
    await run.begin(0)
    run.start(1)
    await run.admitted(1)
    await run.steps_pass(3)
    assert await run.finish() == [counted(run.steps)] * 2
    assert logged == list(range(run.steps))
    assert {each.task for each in run.replays(1)} == {0}


@partial(jax.jit, donate_argnums=(0, 1))
def consume(weights, total):
    return weights * 3 + total, total + 1


async def test_several_sums_of_every_kind_with_donation(team, blocking_copies):
    """The member changes its totals in place, or donates them, before the joiner is sent them."""

    def state():
        weights = jnp.zeros(1 << 19, jnp.int32)
        return {"weights": weights, "key": jax.random.key(1), "host": np.zeros(3), "count": 0}

    async def step_fn(state, step):
        mine = sum(step.index + shard for shard in step.shards(6))
        host = await step.sum(np.full(3, float(mine)))
        host /= 2
        half = await step.mean({"one": jnp.ones(5, jnp.bfloat16), "none": jnp.zeros(0)})
        total = await step.sum(jnp.full(1 << 19, mine, jnp.int32))
        await step.sum(())
        await step.commit()
        weights, _ = consume(state["weights"], total)
        assert state["weights"].is_deleted()
        return {
            "weights": weights,
            "key": jax.random.fold_in(state["key"], step.index),
            "host": state["host"] + host,
            "count": state["count"] + int(half["one"][0]),
        }

    run = Running(team(2, max_tasks=3), step_fn, state, verify_every=1, on_divergence="fail")
    await run.begin(0, 1)
    compiling(run, 2, 3)
    run.start(2)
    await run.admitted(2)
    finals = await run.finish()
    [alone] = await team(1).run(state(), step_fn, run.steps)
    assert [*map(bits, finals)] == [bits(alone)] * 3
    assert blocking_copies == []


async def test_accumulate_runs_its_function_in_the_first_replay_alone(team, blocking_copies):
    data = [np.float32(each % 7) for each in range(600_000)]
    loaders, calls, replays = {}, [], []
    second = jax.devices()[-1]

    async def step_fn(state, step):
        def gradient(state, batch, key):
            calls.append(step.replaying)
            return {"near": jnp.bfloat16(batch), "far": jax.device_put(batch, second)}

        loader = loaders.setdefault(asyncio.current_task(), Loader(data, 4))
        mean = await step.accumulate(gradient, loader, state)
        assert (mean["near"].dtype, mean["far"].devices()) == (jnp.bfloat16, {second})
        replays.append(step.replaying)
        return state + float(mean["near"]) + float(mean["far"])

    run = Running(team(1, max_tasks=2), step_fn, lambda: 0.0)
    await run.begin(0)
    compiling(run, 1, 5)
    run.start(1)
    await run.admitted(1)
    assert await run.finish() == [sum(data[: 4 * run.steps]) / 2] * 2
    assert (sum(calls), blocking_copies) == (1, [])
    assert sum(replays) > 5


async def test_a_step_that_is_retried_is_replayed_once(team, blocking_copies):
    aborted = []

    async def step_fn(state, step):
        new = await count_shards(state, step)
        if not step.replaying and task_of(step) == 1 and step.index not in aborted:
            aborted.append(step.index)
            raise StepAborted("once more")
        return new

    run = Running(team(2, max_tasks=3), step_fn)
    await run.begin(0, 1)
    compiling(run, 2, 3)
    run.start(2)
    await run.admitted(2)
    assert await run.finish() == [counted(run.steps)] * 3
    replayed = [each.index for each in run.replays(2)]
    assert len(set(replayed)) == len(replayed) > 3
    assert set(replayed) <= set(aborted)
    assert blocking_copies == []


async def test_a_joiner_takes_over_the_checkpoints(team, tmp_path, blocking_copies):
    checkpoints = Checkpoints(tmp_path, every=3)
    run = Running(team(1, max_tasks=2), checkpoints=checkpoints)
    await run.begin(0)
    compiling(run, 1, 7)
    run.start(1)
    await run.admitted(1)
    await run.kill(0)
    await run.steps_pass(4)
    assert await run.finish() == [counted(run.steps)]
    assert checkpoints.restore(ZERO) == (counted(run.steps), run.steps)
    assert blocking_copies == []


async def test_under_train_sync(team, shared, blocking_copies):
    run, seen = Running(team(1, max_tasks=2)), []
    await run.begin(0)

    def step_fn(state, step):
        seen.append((step.replaying, threading.get_ident()))
        run.stopping |= not step.replaying
        mine = sum((step.index + 1) * (shard + 1) for shard in step.shards(6))
        return (state * 31 + step.sum(np.int64(mine))) % 1_000_003

    def work():
        with connect_sync(shared.address, job=run.job.job, task_id=1, **run.job.sizes) as client:
            return train_sync(client, ZERO, step_fn, None, join="background"), threading.get_ident()

    final, thread = await asyncio.to_thread(work)
    assert [final] == await run.finish() == [counted(run.steps)]
    assert set(seen) == {(True, thread), (False, thread)}
    assert blocking_copies == []


@pytest.mark.parametrize("ends_at", ["sum", "commit"])
async def test_a_spare_compiles_once_while_the_others_do(team, ends_at, log):
    calls, compiled = [], asyncio.Event()

    async def step_fn(state, step):
        calls.append((task_of(step), step.index, step.replaying, step.shards(2)))
        if step.replaying:
            compiled.set()
        elif step.shards(2):
            await asyncio.wait_for(compiled.wait(), PATIENCE)
        await (step.commit() if ends_at == "commit" else step.sum(len(step.shards(2))))
        assert not step.replaying
        return state + 1

    assert await team(3).run(0, step_fn, 3, join="background") == [3] * 3
    assert [each for each in calls if each[2]] == [(2, 0, True, range(1))]
    assert [index for task, index, *_ in calls if task == 0] == [0, 1, 2]
    assert log.text == ""


async def test_nobody_compiles_as_a_member_although_a_first_step_moves_the_state(team):
    """Task 2 is a spare, which is needed once task 0 has died. That one then joins again."""
    mesh, compiled = jax.sharding.Mesh(jax.devices(), "x"), {}

    async def step_fn(state, step):
        if step.shards(2):
            compiled.setdefault((asyncio.current_task(), state.sharding), step.replaying)
        return jax.device_put(state + await step.sum(1.0), jax.NamedSharding(mesh, jax.P()))

    run = Running(team(3), step_fn, lambda: jnp.zeros(3))
    run.shards = 2
    await run.begin(0, 1, 2)
    spare = run.workers[2]
    await run.kill(0)
    await run.steps_pass(2)
    run.start(0)
    await run.admitted(0)
    await run.finish()
    for worker in (spare, run.workers[0]):
        assert [first for (x, _), first in compiled.items() if x is worker] == [True, True]


async def test_under_blocking_joins_a_spare_gets_no_extra_call(team):
    calls = []

    async def step_fn(state, step):
        calls.append(step.replaying)
        return state + await step.sum(len(step.shards(1)))

    assert await team(2).run(0, step_fn, 2) == [2, 2]
    assert calls == [False] * 4


async def test_a_blocking_join_that_holds_the_others_names_the_option(team, log):
    run = Running(team(1, max_tasks=2), join="blocking")
    await run.begin(0)

    async def compile_until_it_is_said(worker, step):
        if worker == 1 and not any(x.worker == 1 for x in run.calls[:-1]):
            await asyncio.sleep(1.2 + time.monotonic() - began)  # Longer than any step before.

    began, run.before = time.monotonic(), compile_until_it_is_said
    await run.steps_pass(2)
    run.start(1)
    await run.admitted(1)
    await run.finish()
    [said] = [each for each in log.messages if 'join="background"' in each]
    assert "the members waited" in said


async def test_another_join_is_refused(team):
    with pytest.raises(InvalidRequest, match='join must be "blocking" or "background", not True'):
        await team(1).run(ZERO, count_shards, 1, join=True)


@pytest.mark.parametrize(
    ("difference", "complaint"),
    [
        ({"seed": 5}, "seed is 5 here, but 0 in the job"),
        ({"state": np.zeros(2)}, "in the job's state, but .* in this worker's state"),
    ],
)
async def test_a_joiner_that_does_not_fit_is_refused_before_it_disturbs_anyone(
    team, difference, complaint
):
    run = Running(team(1, max_tasks=2))
    await run.begin(0)
    options = {"state": ZERO, "join": "background", **difference}
    with pytest.raises(InvalidRequest, match=complaint):
        await run.job.start(1, step_fn=count_shards, steps=None, **options)
    assert await run.finish() == [counted(run.steps)]
    assert [(x.index, x.members) for x in run.calls] == [(x, (0,)) for x in range(run.steps)]
