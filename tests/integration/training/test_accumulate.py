"""`step.accumulate` gives the mean over the shards, however they are dealt out."""

import asyncio
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from coordsvc_client import InvalidRequest, connect_sync
from coordsvc_client.jax import Loader, _accumulate, train_sync
from coordsvc_client.jax._data_parallel.attempt import Attempt
from tests.integration.training.team import bits
from tests.support.harness import PATIENCE
from tests.support.marks import slow


async def accumulated(job, fn, batches, *args):
    """What each member got, once that is seen to be the same bits."""
    results = []

    async def step_fn(state, step):
        results.append(await step.accumulate(fn, Loader(batches, len(batches)), *args))
        return state

    await job.run(0, step_fn, 1)
    assert [bits(each) for each in results] == [bits(results[0])] * job.sizes["num_tasks"]
    return results


@pytest.mark.parametrize("members", [1, 5, *slow(2, 3, 4)])
async def test_the_mean_of_every_kind_of_leaf(team, members):
    # Added up in their own dtypes, the ones would be lost, and the others would overflow.
    batches = [
        {
            "bfloat16": jnp.bfloat16(each),
            "float16": np.float16(60_000),
            "int8": np.int8(100),
            "bool": each > 1,
            "python": each * 2**32,
            "complex": each * 1j,
            "float0": np.zeros(2, jax.dtypes.float0),
        }
        for each in (512, 1, 1, 2)
    ]
    [mean, *_] = await accumulated(team(members), lambda batch, key: batch, batches)
    assert mean.pop("float0").dtype == jax.dtypes.float0
    assert {name: (each.dtype.name, each.item()) for name, each in mean.items()} == {
        "bfloat16": ("bfloat16", 129),
        "float16": ("float16", 60_000),
        "int8": ("float32", 100),
        "bool": ("float32", 0.5),
        "python": ("float32", 129 * 2**32),
        "complex": ("complex64", 129j),
    }


async def test_a_member_with_no_shard_adds_nothing(team):
    [mean, *_] = await accumulated(team(3), lambda batch, key: float(batch), [1, 2])
    assert mean == 1.5


async def test_gathered_calls_sum_in_one_order_whichever_loader_is_quicker(team):
    class Held(list):
        def __getitem__(self, index):
            assert read.wait(PATIENCE)
            return super().__getitem__(index)

    class Releasing(list):
        def __getitem__(self, index):
            threading.Timer(0.05, read.set).start()
            return super().__getitem__(index)

    async def step_fn(state, step):
        first, second = (Held, Releasing) if step.rank else (list, list)
        loaders = Loader(first([1, 3]), 2), Loader(second([np.ones(2)] * 2), 2)
        means = await asyncio.gather(*(step.accumulate(lambda x, _: x, each) for each in loaders))
        return sum(each.sum().item() for each in means)

    read = threading.Event()
    assert await team(2).run(0.0, step_fn, 1, max_retries=0) == [4, 4]


async def test_shards_see_nothing_of_each_other_and_the_arguments_stay_whole(team):
    reused = np.zeros(2, np.float32)

    def fn(model, batch, key):
        kept, model["seen"] = model["weights"], model["seen"] + batch
        reused[:] = batch
        return kept, model["seen"], reused

    model = {"weights": jnp.ones(2), "seen": 0}
    [mean] = await accumulated(team(1), fn, [1, 2, 3, 6], model)
    assert [each.tolist() for each in mean] == [[1, 1], 3, [3, 3]]
    assert (model["weights"].tolist(), model["seen"]) == ([1, 1], 0)


@pytest.mark.slow
@pytest.mark.parametrize("members", [1, 3])
async def test_an_nnx_module_s_gradients_and_statistics(team, members):
    from flax import nnx

    @nnx.jit
    def gradients(model, batch):
        return nnx.grad(lambda model: model(batch).sum())(model), nnx.state(model, nnx.BatchStat)

    def fn(model, batch, key):
        return gradients(model, batch)

    model = nnx.BatchNorm(1, momentum=0.5, rngs=nnx.Rngs(0))
    batches = [np.full((2, 1), each, "f") for each in (2, 6)]
    [(grads, statistics), *_] = await accumulated(team(members), fn, batches, model)
    assert (grads["bias"][0], statistics["mean"][0], model.mean[0]) == (2, 2, 0)


@pytest.mark.parametrize(("layer", "leaf"), [("BatchNorm", "mean"), ("Dropout", "rngs.count")])
async def test_a_change_to_a_module_that_would_be_lost_is_refused(team, layer, leaf):
    from flax import nnx

    model = getattr(nnx, layer)({"BatchNorm": 1, "Dropout": 0.5}[layer], rngs=nnx.Rngs(0))
    loss, batches = nnx.jit(lambda model, batch, key: model(batch).sum()), [np.ones((2, 1), "f")]
    with pytest.raises(InvalidRequest, match=rf"changed the leaf '0\.{leaf}.*would be lost"):
        await accumulated(team(1), loss, batches, model)


async def test_a_function_that_donates_its_arguments_is_refused(team):
    fn = jax.jit(lambda weights, batch, key: weights + batch, donate_argnums=0)
    with pytest.raises(InvalidRequest, match="has donated the leaf '0' of its arguments"):
        await accumulated(team(1), fn, [1, 2], jnp.arange(3) + 1)


@pytest.mark.slow
async def test_a_module_whose_tied_weights_would_come_apart_is_refused(team):
    from flax import nnx

    layer = nnx.BatchNorm(1, rngs=nnx.Rngs(0))
    with pytest.raises(InvalidRequest, match=r"is tied .* in the function that accumulate calls"):
        await accumulated(team(1), lambda *_: 0.0, [0], nnx.Sequential(layer, layer))


async def test_a_large_tree_is_summed_in_parts(team, monkeypatch):
    monkeypatch.setattr(_accumulate, "_SMALLEST_PART", 4)
    tree = {f"{at}": np.full(4, at, np.float32) for at in range(20)}
    sums, reduce = [], Attempt.reduce

    def counting(self, part, **options):
        sums.append(len(jax.tree.leaves(part)))
        return reduce(self, part, **options)

    monkeypatch.setattr(Attempt, "reduce", counting)

    def scale(batch, key):
        return jax.tree.map(lambda each: each * batch, tree)

    async def step_fn(state, step):
        return await step.accumulate(scale, Loader([1, 2, 0], 3))

    for result in await team(2).run(tree, step_fn, 1):
        np.testing.assert_equal(jax.device_get(result), tree)
    assert sums == [2] * 20


@pytest.mark.parametrize("axes", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.sampled(2)
async def test_the_mean_lies_where_the_results_do_even_with_no_shard(team, axes):
    mesh = jax.make_mesh((jax.device_count(),), ("x",), (axes,))
    specs = [PartitionSpec("x", None), PartitionSpec(None, "x")]
    params = [jax.device_put(np.ones((8, 8), "f"), NamedSharding(mesh, each)) for each in specs]
    fn = jax.jit(lambda params, batch, key: (params[0].sum(), [x * batch for x in params[::-1]]))
    for total, grads in await accumulated(team(2), fn, [2.0], params):
        assert total.sharding.is_equivalent_to(NamedSharding(mesh, PartitionSpec()), 0)
        for grad, param in zip(grads, params[::-1], strict=True):
            assert grad.sharding.is_equivalent_to(param.sharding, 2)


async def test_leaves_on_one_device_while_a_mesh_is_set(team):
    leaf = jax.device_put(np.ones(2, jnp.bfloat16), jax.devices()[-1])
    with jax.set_mesh(jax.make_mesh((jax.device_count(),), ("x",))):
        [mean] = await accumulated(team(1), lambda batch, key: leaf, [0, 1, 2])
    assert (mean.tolist(), mean.sharding) == ([1, 1], leaf.sharding)


@pytest.mark.parametrize("members", [4, *slow(1)])
def test_the_blocking_form_with_keys_under_a_transfer_guard(shared, members):
    draw = jax.jit(lambda key: jax.random.uniform(key, dtype=jnp.bfloat16))
    place = {"job": f"guarded-{members}", "num_tasks": members}

    def step_fn(state, step):
        with jax.transfer_guard("disallow"):
            mean = step.accumulate(lambda at, key: (draw(key), at), Loader(range(3), 3))
        draws = [float(draw(step.key(shard))) for shard in range(3)]
        assert mean == (jnp.bfloat16(np.mean(draws)), 1)
        return state + 1

    def work(task_id):
        with connect_sync(shared.address, task_id=task_id, **place) as client:
            return train_sync(client, 0, step_fn, 1)

    with ThreadPoolExecutor(members) as pool:
        assert list(pool.map(work, range(members))) == [1] * members


@pytest.mark.parametrize(
    ("fn", "complaint"),
    [
        (lambda at, key: {"a": np.ones(at + 1)}, "leaf 'a' is float32[1], then float32[2]"),
        (lambda at, key: {"ab"[at]: 1.0}, "leaf 'a' is float32[], then missing"),
        (lambda at, key: [tuple, list][at]([1.0]), "a container's type"),
        (lambda at, key: {"rng": key}, "leaf 'rng' has the dtype key<fry>"),
        (lambda at, key: (1.0, "note"), "leaf '1' is 'note'"),
        (None, "takes a function, a Loader"),
    ],
)
async def test_misuse_is_explained(team, fn, complaint):
    with pytest.raises(InvalidRequest, match=re.escape(complaint)):
        await accumulated(team(1), fn, [0, 1])


async def test_on_several_cpus_no_call_is_queued_behind_one_that_may_have_a_collective(team):
    """XLA can deadlock then, though only now and then, and in a group."""
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:2], "x"), jax.P("x"))
    slow = jax.jit(lambda x: jax.lax.fori_loop(0, 300, lambda _, y: jnp.sin(y), x))
    results, were_ready = [], []

    def fn(weights, batch, key):
        were_ready.extend(each.is_ready() for each in results)
        results.append(slow(weights))
        return results[-1]

    async def step_fn(weights, step):
        return await step.accumulate(fn, Loader([0, 0], shards=2), weights)

    await team(1).run(jax.device_put(jnp.ones(100_000), sharding), step_fn, 1)
    assert were_ready == [True]
