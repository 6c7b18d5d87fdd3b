"""With no fault, the result is that of the rule."""

import asyncio

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from coordsvc_client import connect_sync
from coordsvc_client.jax import train_diloco_sync
from coordsvc_client.jax._diloco.fragments import Rows, cut, from_rows
from tests.integration.training.diloco.support import (
    Program,
    by_the_rule,
    descend,
    distance,
    first_params,
    first_state,
    run,
)
from tests.integration.training.team import bits, task_of


@pytest.mark.parametrize(
    ("workers", "rule"),
    [
        (1, {"sync_every": 4}),
        (2, {"sync_every": 1}),
        (3, {"sync_every": 6, "fragments": 2, "delay": 2}),
        (4, {"sync_every": 8, "fragments": 4, "delay": 1, "alpha": 0.3}),
    ],
)
async def test_every_member_gets_the_rules_result_with_the_same_bits(team, workers, rule):
    program = Program()
    first, *others = await run(team(workers), program, 24, **rule)
    assert distance(first, by_the_rule(workers, 24, **rule)) < 1e-5
    assert all(bits(each) == bits(first) for each in others)
    for task in range(workers):
        expected = [(x, x * workers + task, tuple(range(workers))) for x in range(24)]
        assert program.calls[task] == expected


def test_the_oracle_tells_the_settings_apart():
    rule = {"sync_every": 8, "fragments": 2, "delay": 1, "alpha": 0.3}
    for change in ({"fragments": 4}, {"delay": 2}, {"alpha": 0.2}, {"rate": 0.6}):
        assert distance(by_the_rule(2, 16, **rule), by_the_rule(2, 16, **rule | change)) > 1e-2


async def test_the_blocking_form_takes_an_optax_optimizer(shared):
    def work(task):
        with connect_sync(shared.address, job="diloco-sync", task_id=task, num_tasks=2) as client:
            outer = optax.sgd(0.4, momentum=0.9, nesterov=True)
            return train_diloco_sync(
                client, *first_state(), descend, 8, sync_every=4, fragments=2, outer_optimizer=outer
            )

    finals = await asyncio.gather(*(asyncio.to_thread(work, task) for task in range(2)))
    assert distance(finals[1], by_the_rule(2, 8, 4, fragments=2, rate=0.4)) < 1e-5


async def test_an_outer_optimizer_sees_the_names_of_all_leaves(team):
    labels = {"a": "trained", "b": "frozen", "c": "trained", "d": "frozen"}
    outer = optax.partition({"trained": optax.adam(0.1), "frozen": optax.set_to_zero()}, labels)
    [final] = await run(team(1), descend, 4, sync_every=2, fragments=2, outer_optimizer=outer)
    assert [x for x in final if (final[x] == 0.5).all()] == ["b", "d"]


async def test_members_start_from_one_model_and_each_from_its_own_local_state(team):
    seen, job = {}, team(3)

    def inner_fn(params, local_state, step):
        seen[task_of(step)] = float(params), local_state
        return params, local_state

    await asyncio.gather(
        *(job.start(x, (x + 0.5, f"of {x}"), inner_fn, 1, sync_every=1) for x in range(3))
    )
    assert seen == {x: (0.5, f"of {x}") for x in range(3)}


async def test_a_key_depends_on_the_seed_and_the_batch_alone(team):
    async def keys(workers, seed):
        seen = {}

        def inner_fn(params, local_state, step):
            seen[step.batch_index] = tuple(jax.random.key_data(step.key()).tolist())
            return params, local_state

        await run(team(workers), inner_fn, 4 // workers, sync_every=2, seed=seed)
        return seen

    alone = await keys(1, 7)
    assert await keys(2, 7) == alone
    assert len({*alone.values(), *(await keys(1, 8)).values()}) == 8


async def test_numpy_programs_and_odd_leaves_work(team):
    def state():
        params = {"empty": np.zeros((0, 3), np.float32), "half": jnp.ones(3, jnp.bfloat16)}
        return params | {"scalar": 1.0}, {"count": 0, "key": jax.random.key(0)}

    def inner_fn(params, local_state, step):
        moved = jax.tree.map(lambda x: np.asarray(x) - np.asarray(0.125, x.dtype), params)
        return moved, local_state | {"count": local_state["count"] + 1}

    outer = optax.sgd(1.0)
    final, _ = await run(team(2), inner_fn, 4, state, sync_every=2, outer_optimizer=outer)
    expected = {"half": jnp.full(3, 0.5, jnp.bfloat16), "scalar": jnp.float32(0.5)}
    assert bits(final) == bits(expected | {"empty": jnp.zeros((0, 3))})


async def test_an_infinity_that_no_step_moves_stays(team):
    def state():
        return jnp.array([-jnp.inf, 0]), None

    options = {"sync_every": 1, "alpha": 0.5, "compress": "int8", "outer_optimizer": optax.sgd(1.0)}
    final, _ = await run(team(2), lambda x, y, step: (x + 1, y), 2, state, **options)
    np.testing.assert_allclose(final, [-np.inf, 2], rtol=1e-6)


async def test_a_local_state_may_begin_as_the_parameters_themselves(team):
    halve = jax.jit(lambda x: x / 2, donate_argnums=0)

    def state():
        return (weights := jnp.ones(4)), weights

    def inner_fn(params, average, step):
        return params - 1, halve(average)

    outer = optax.sgd(1.0)
    finals = await run(team(2), inner_fn, 2, state, sync_every=2, outer_optimizer=outer)
    assert np.array_equal(finals, np.full((2, 4), -1))


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
async def test_sharded_parameters_stay_so_and_compile_once(team, kind):
    if jax.device_count() < 2:
        pytest.skip("it needs two devices")
    mesh = jax.make_mesh((2,), ("x",), (kind,), devices=jax.devices()[:2])
    specs = {"a": jax.P(None, "x"), "b": jax.P("x"), "c": jax.P(), "d": jax.P("x")}
    shardings = {name: jax.NamedSharding(mesh, spec) for name, spec in specs.items()}
    seen = set()

    def inner_fn(params, velocity, step):
        seen.update((x, y.sharding.shard_shape(y.shape)) for x, y in params.items())
        return descend(params, velocity, step)

    def state():
        return tuple(jax.device_put(each, shardings) for each in first_state())

    rule = {"sync_every": 4, "fragments": 2, "delay": 1, "alpha": 0.5}
    with jax.set_mesh(mesh):
        _, final = await run(team(2), inner_fn, 8, state, **rule)
    assert distance(final, by_the_rule(2, 8, **rule)) < 1e-5
    assert all(x.sharding.is_equivalent_to(shardings[name], x.ndim) for name, x in final.items())
    assert len(seen) == len(first_params())


async def test_it_moves_arrays_under_a_transfer_guard(team):
    states = [first_state(), first_state()]
    halve = jax.jit(lambda tree: jax.tree.map(lambda x: x / 2, tree))
    jax.config.update("jax_transfer_guard", "disallow")
    try:
        finals = await run(
            team(2), lambda x, y, step: (halve(x), y), 2, states.pop, sync_every=1, compress="int8"
        )
    finally:
        jax.config.update("jax_transfer_guard", None)
    assert bits(finals[0]) == bits(finals[1]) != bits(first_state()[0])


@pytest.mark.parametrize(
    ("sizes", "count", "lengths"),
    [
        ([5] * 6, 3, [2, 2, 2]),
        ([100, 1, 1, 1, 1], 3, [1, 2, 2]),
        ([1, 1, 1, 100], 3, [2, 1, 1]),
        ([0, 0, 0], 3, [1, 1, 1]),
        ([1, 9, 1, 9, 1, 9], 2, [3, 3]),
    ],
)
def test_fragments_are_runs_of_about_equal_size(sizes, count, lengths):
    runs = cut(sizes, count)
    assert [len(sizes[each]) for each in runs] == lengths
    assert [x for each in runs for x in range(len(sizes))[each]] == [*range(len(sizes))]


@pytest.mark.parametrize("piece_rows", [1, 2, 3, 100])
def test_leaves_go_into_rows_and_back_whatever_the_pieces(piece_rows):
    shapes = [(0,), (), (256,), (0, 2), (3, 300), (257,), (0,)]
    leaves = [jnp.arange(np.prod(x), dtype=np.float32).reshape(x) + 1 for x in shapes]
    rows = Rows(leaves)
    pieces = [slice(x, min(x + piece_rows, len(rows))) for x in range(0, len(rows), piece_rows)]
    whole = np.concatenate([rows.read(each) for each in reversed(pieces)][::-1])
    assert (len(whole), np.count_nonzero(whole)) == (8, 1 + 256 + 900 + 257)
    assert all(map(np.array_equal, from_rows(whole, leaves), leaves))
