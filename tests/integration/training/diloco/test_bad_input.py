import asyncio

import jax
import jax.numpy as jnp
import optax
import pytest

from coordsvc_client import InvalidRequest, connect, connect_sync
from coordsvc_client.jax import train, train_diloco, train_diloco_sync
from tests.integration.training.diloco.support import Program, descend, first_state, run
from tests.integration.training.team import ZERO, count_shards


def _on(device):
    return jax.device_put(jnp.zeros(2), jax.devices()[device])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fragments": 3}, "fragments must divide sync_every, and 3 does not divide 8; .*=9"),
        ({"steps": 18, "fragments": 2}, "multiple of a window, .* = 4 steps, .*try steps=20"),
        ({"delay": 4, "fragments": 2}, "delay must be shorter than a window, .* = 4 steps"),
        ({"fragments": 8}, "a fragment is at least one leaf, and params has 4"),
        ({"fragments": 16}, "fragments must divide sync_every"),
        ({"sync_every": 0}, "sync_every must be from 1"),
        ({"sync_every": 8.0}, "sync_every must be an integer"),
        ({"steps": None}, "steps must be an integer"),
        ({"delay": -1}, "delay must be from 0"),
        ({"alpha": 1.5}, "alpha must be a number from 0 to 1"),
        ({"alpha": float("nan")}, "alpha must be a number from 0 to 1"),
        ({"compress": "fp8"}, 'compress must be None, "bfloat16" or "int8"'),
        ({"compress": jnp.int8}, 'compress must be None, "bfloat16" or "int8"'),
        ({"pace": "fast"}, 'pace must be "equal" or "adaptive"'),
        ({"outer_optimizer": optax.sgd}, "outer_optimizer must be Optax's"),
        ({"outer_optimizer": optax.lbfgs()}, "outer_optimizer cannot be traced"),
        ({"checkpoints": "folder"}, r"must be Checkpoints\(directory\)"),
        ({"inner_fn": None}, "inner_fn must be a function"),
        ({"state": lambda: ({"n": jnp.arange(2)}, None)}, "'params.n' is of type int32, .*move it"),
        ({"state": lambda: ({"n": 3}, None)}, "'params.n' is of type int, .*move it"),
        ({"state": lambda: ([_on(0), _on(1)], None)}, "'params.0' and 'params.1' lie on different"),
        ({"state": lambda: ({}, None)}, "params has 0 .* give the model's arrays"),
        ({"state": lambda: (1.0, {"f": print})}, "'local_state.f'"),
    ],
)
async def test_what_cannot_work_is_refused_before_the_first_step(team, options, message):
    job, program = team(1), Program()
    with pytest.raises(InvalidRequest, match=message):
        await run(job, **{"inner_fn": program, "steps": 16, "sync_every": 8} | options)
    assert not program.calls
    assert not (await job.status()).round


def _to_bfloat16(tree):
    return jax.tree.map(lambda x: x.astype(jnp.bfloat16), tree)


def _deleting(params, local_state, step):
    params["a"].delete()
    return params, local_state


@pytest.mark.parametrize(
    ("inner_fn", "message"),
    [
        (lambda x, y, step: x, r"must return \(params, local_state\), and returned a dict"),
        (lambda x, y, step: (x, y, 0.5), "returned 3 values; give metrics to client.report"),
        (lambda x, y, step: (x, None), "'local_state.a', and what inner_fn returned has not"),
        (lambda x, y, step: (_to_bfloat16(x), y), "'params.a' from float32 into bfloat16"),
        (_deleting, "inner_fn returned a deleted array as the leaf 'params.a'"),
    ],
)
async def test_a_wrong_result_of_inner_fn_is_named(team, inner_fn, message):
    with pytest.raises(InvalidRequest, match=message):
        await run(team(1), inner_fn, 2, sync_every=2)


async def test_a_step_that_moves_or_shards_the_parameters_is_noticed_at_once(team, caplog):
    with pytest.raises(InvalidRequest, match="has moved 'params' to other devices"):
        await run(team(1), lambda x, y, step: (_on(1), y), 2, lambda: (_on(0), None), sync_every=2)
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:2], "x"), jax.P("x"))

    def sharding_step(params, local_state, step):
        return jax.device_put(params, sharding), local_state

    await run(team(1), sharding_step, 4, lambda: (jnp.zeros(2), None), sync_every=2)
    assert caplog.text.count("shards 'params' otherwise than its global copy") == 1


async def test_a_python_float_for_a_parameter_is_named(team):
    with pytest.raises(InvalidRequest, match="'params' from float32 into float;"):
        await run(team(1), lambda x, y, step: (0.5, y), 2, lambda: (1.0, None), sync_every=2)


async def test_too_few_steps_for_every_fragment_get_a_warning(team, caplog):
    await run(team(1), descend, 4, sync_every=8, fragments=2)
    assert "the last fragments come back as they were" in caplog.text


async def test_a_worker_with_other_settings_is_refused(team):
    job = team(2)
    job.start(0, first_state(), descend, 8, sync_every=4)
    with pytest.raises(InvalidRequest, match="delay is 1 here, but 0 in the job"):
        await job.start(1, first_state(), descend, 8, sync_every=4, delay=1)


async def test_a_worker_with_another_model_is_refused(team):
    job = team(2)
    job.start(0, ({"w": jnp.zeros((2, 3))}, None), lambda x, y, step: (x, y), 8, sync_every=4)
    with pytest.raises(InvalidRequest, match=r"\['params.w'\] is 'float32\[3, 2\]' here"):
        await job.start(1, ({"w": jnp.zeros((3, 2))}, None), descend, 8, sync_every=4)


async def test_a_worker_with_another_method_is_refused(team):
    job = team(2)
    job.start(0, first_state(), descend, 8, sync_every=4)
    async with connect(job.coordinator.address, job=job.job, task_id=1, num_tasks=2) as client:
        with pytest.raises(InvalidRequest, match="'train' here, but 'train_diloco' in the job"):
            await train(client, ZERO, count_shards, 8)


async def test_each_form_takes_its_own_client_and_no_group(shared):
    arguments = (*first_state(), descend, 4)
    async with connect(shared.address, job="forms", task_id=0, num_tasks=2, group_size=2) as client:
        with pytest.raises(InvalidRequest, match="with connect, use train_diloco"):
            train_diloco_sync(client, *arguments, sync_every=4)
        with pytest.raises(InvalidRequest, match="is one process, and this job has groups of 2"):
            await train_diloco(client, *arguments, sync_every=4)

    def blocking():
        with connect_sync(shared.address, job="forms-sync", task_id=0, num_tasks=1) as client:
            asyncio.run(train_diloco(client, *arguments, sync_every=4))

    with pytest.raises(InvalidRequest, match="with connect_sync, use train_diloco_sync"):
        await asyncio.to_thread(blocking)
