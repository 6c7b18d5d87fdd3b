import shutil
from collections import defaultdict
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

from coordsvc_client import InvalidRequest
from coordsvc_client.jax import Checkpoints
from coordsvc_client.jax._lockstep.plane import Plane
from tests.integration.training.diloco.support import (
    Program,
    by_the_rule,
    descend,
    distance,
    first_params,
    first_state,
    run,
)
from tests.integration.training.team import bits, until


async def test_a_save_comes_at_the_first_end_of_a_window_at_which_it_is_due(team, tmp_path):
    checkpoints = Checkpoints(tmp_path, every=20, keep=None)
    final, _ = await run(team(2), descend, 24, sync_every=6, checkpoints=checkpoints)
    assert checkpoints.all_steps() == [24]
    like = {"params": first_state()[0], "next_batch": 0}
    assert bits(checkpoints.restore(like)) == bits(({"params": final, "next_batch": 48}, 24))
    checkpoints = Checkpoints(tmp_path / "more", every=10, keep=None)
    await run(team(2), descend, 18, sync_every=6, checkpoints=checkpoints)
    assert checkpoints.all_steps() == [12, 18]
    saved, _ = checkpoints.restore({"params": first_params()}, 12)
    assert distance(saved["params"], by_the_rule(2, 12, 6)) < 1e-5


async def test_a_resumed_run_has_the_outer_state_and_the_local_state(team, tmp_path):
    """And the default optimizer's state is Optax's."""
    options = {"sync_every": 4, "checkpoints": Checkpoints(tmp_path)}
    await run(team(1), descend, 8, **options)
    outer = optax.sgd(0.7, momentum=0.9, nesterov=True)
    [final] = await run(team(1), program := Program(), 16, outer_optimizer=outer, **options)
    assert program.indices(0) == [*range(8, 16)]
    assert distance(final, by_the_rule(1, 16, 4)) < 1e-5


async def test_every_member_resumes_with_the_local_state_that_was_saved(
    team, tmp_path, monkeypatch
):
    """Even one that asks for it when the source is far into the window."""
    seen, copy = defaultdict(list), Plane.copy

    def inner_fn(params, count, step):
        seen[step.rank].append(count)
        return params, count + 1

    async def late(plane, *arguments):
        await until(lambda: len(seen[0]) == 8)
        return await copy(plane, *arguments)

    options = {"state": lambda: (1.0, 0), "sync_every": 4, "checkpoints": Checkpoints(tmp_path)}
    await run(team(1), inner_fn, 4, **options)
    monkeypatch.setattr(Plane, "copy", late)
    await run(team(2), inner_fn, 8, **options)
    assert seen[1] == [4, 5, 6, 7]


async def test_every_kind_of_leaf_comes_back_where_it_was(team, tmp_path):
    """One member restores it, and the other copies it. Only some lie on the default device."""
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[1:3], "x"), jax.P(None, "x"))

    def state():
        sharded = jax.device_put(np.arange(8, dtype=np.float32).reshape(2, 4), sharding)
        arrays = [jax.random.key(3), jnp.asarray(2), jnp.ones(3, jnp.bfloat16), jnp.zeros((0, 2))]
        return sharded + 1, [sharded, *arrays, np.arange(3), np.float64(2), 7, "text"]

    def forms(tree):
        places = [
            (x.sharding, x.committed) for x in jax.tree.leaves(tree) if hasattr(x, "sharding")
        ]
        return bits(tree), [(each.device_set, each.is_fully_replicated, x) for each, x in places]

    def inner_fn(params, local_state, step):
        seen.append(forms((params, local_state)))
        return params, local_state

    seen, options = [], {"sync_every": 1, "checkpoints": Checkpoints(tmp_path)}
    await run(team(1), inner_fn, 1, state, **options)
    await run(team(2), inner_fn, 2, state, **options)
    assert seen == [forms(state())] * 3


async def test_a_run_resumes_with_other_members_and_windows_and_no_batch_again(team, tmp_path):
    options = {"fragments": 2, "checkpoints": Checkpoints(tmp_path)}
    await run(team(3), before := Program(), 8, sync_every=4, **options)
    first, second = await run(team(2), after := Program(), 20, sync_every=10, delay=3, **options)
    assert bits(first) == bits(second)
    assert after.indices(1) == [*range(8, 20)]
    assert sorted(before.batches() + after.batches()) == [*range(3 * 8 + 2 * 12)]


async def test_a_checkpoint_of_format_1_resumes(team, tmp_path):
    """It is of step 2, from a run of this program. Never remake it."""

    def state():
        return {"a": np.zeros(2, np.float32), "b": np.zeros((), np.float32)}, {"count": 0}

    def inner_fn(params, local_state, step):
        seen.append((step.index, step.batch_index, local_state["count"]))
        return jax.tree.map(lambda x: x - 1, params), {"count": local_state["count"] + 1}

    shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "run")
    seen, options = [], {"sync_every": 2, "checkpoints": Checkpoints(tmp_path / "run")}
    [final] = await run(team(1), inner_fn, 4, state, fragments=2, **options)
    assert seen == [(2, 2, 2), (3, 3, 3)]
    # Each fragment's two deltas are alike, of one step and of two.
    np.testing.assert_allclose(final["a"], -0.7 * (1.9 * 1 + 1.9 * 1 + 0.81 * 1), rtol=1e-6)
    np.testing.assert_allclose(final["b"], -0.7 * (1.9 * 2 + 1.9 * 2 + 0.81 * 2), rtol=1e-6)


async def test_other_fragments_are_refused_and_say_what_to_do(team, tmp_path):
    await run(team(1), descend, 4, sync_every=4, fragments=2, checkpoints=Checkpoints(tmp_path))
    with pytest.raises(InvalidRequest, match="same fragments and outer_optimizer"):
        await run(team(1), descend, 8, sync_every=4, checkpoints=Checkpoints(tmp_path))


@pytest.mark.parametrize("step", [0, 4])
@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: {"params": x, "other": np.ones(2)}])
async def test_initial_gives_the_parameters(team, tmp_path, wrap, step):
    with ocp.CheckpointManager(tmp_path / "initial") as manager:
        manager.save(step, args=ocp.args.StandardSave(wrap(first_params())))
    checkpoints = Checkpoints(tmp_path / "run", initial=tmp_path / "initial")

    def zeros():
        return jax.tree.map(lambda x: x * 0, first_state())

    _, final = await run(team(2), descend, step + 8, zeros, sync_every=4, checkpoints=checkpoints)
    assert distance(final, by_the_rule(2, 8, 4)) < 1e-5


async def test_an_export_starts_a_run_with_other_fragments(team, tmp_path):
    earlier = Checkpoints(tmp_path / "earlier")
    [trained] = await run(team(1), descend, 4, sync_every=4, fragments=2, checkpoints=earlier)
    earlier.export(tmp_path / "export")
    later = Checkpoints(tmp_path / "later", initial=tmp_path / "export")
    [final] = await run(team(1), lambda x, y, step: (x, y), 8, sync_every=4, checkpoints=later)
    assert bits(final) == bits(trained)
