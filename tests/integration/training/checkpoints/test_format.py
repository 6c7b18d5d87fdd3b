"""What is on disk: who can read it, and how much of it a reader needs."""

import shutil
import uuid
from pathlib import Path

import fsspec
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

from coordsvc_client import InvalidRequest
from coordsvc_client.jax import CheckpointError, Checkpoints
from coordsvc_client.jax._checkpoint.folders import LocalFolder
from coordsvc_client.jax._checkpoint.format import zarr
from tests.integration.training.checkpoints.support import save, steps_in
from tests.integration.training.states import spread
from tests.integration.training.team import bits
from tests.support.harness import peak_memory

FIRST_RELEASE = Path(__file__).parent / "first-release"
PARAMS = {"w": jnp.arange(3.0)}
ADAM_STATE = {"params": PARAMS, "adam": optax.adam(0.1).init(PARAMS)}


@pytest.mark.parametrize("fixture", ["../format-1", "format-1-chunks"])
def test_a_checkpoint_of_format_1_opens(fixture):
    like = {
        "w": jnp.zeros((2, 2), "bfloat16"),
        "key": jax.random.key(0),
        "n": 0,
        "none": np.ones(0),
    }
    state, step = Checkpoints(Path(__file__).parent / fixture).restore(like)
    expected = like | {"w": jnp.eye(2, dtype="bfloat16"), "key": jax.random.key(5), "n": 2**70}
    assert (bits(state), step) == (bits(expected), 12)


@pytest.mark.parametrize(
    ("fixture", "name"),
    [("brackets", "hidden=[64,64]"), ("brackets", "x.__lock\\"), ("backslash", "a\\b")],
)
def test_what_the_first_release_saved_under_an_odd_path_is_recovered(tmp_path, fixture, name):
    shutil.copytree(FIRST_RELEASE / fixture, tmp_path / name)
    shutil.copytree(FIRST_RELEASE / "backslash-stray", tmp_path / "a" / "b")
    like = jax.eval_shape(lambda: ADAM_STATE)
    state, step = Checkpoints(tmp_path / name).restore(like)
    assert (bits(state), step) == (bits(ADAM_STATE), 1)


def test_what_the_first_release_saved_without_arrays_is_not_complete():
    checkpoints = Checkpoints(FIRST_RELEASE / "distributed")
    assert checkpoints.all_steps() == []
    with pytest.raises(CheckpointError, match=r"holds no arrays.*under jax\.distributed"):
        checkpoints.restore(ADAM_STATE)


def test_the_first_release_s_checkpoint_is_kept_if_it_is_the_last_finite_one(local):
    shutil.copytree(FIRST_RELEASE / "brackets", local)
    for step in (2, 3):
        save(Checkpoints(local, keep=1), step, ADAM_STATE | {"params": {"w": jnp.full(3, jnp.nan)}})
    assert steps_in(local) == [1, 3]
    save(Checkpoints(local, keep=1), 4, ADAM_STATE)
    assert steps_in(local) == [4]


def test_the_first_release_s_checkpoint_opens_at_a_url():
    url = f"memory://{uuid.uuid4()}"
    fsspec.filesystem("memory").put(str(FIRST_RELEASE / "brackets"), url, recursive=True)
    assert bits(Checkpoints(url).restore({"params": PARAMS})[0]) == bits({"params": PARAMS})


@pytest.mark.parametrize("shape", [(), (1,), (17,), (5, 3), (3, 11), (2, 3, 7), (1, 1, 40)])
def test_orbax_reads_the_arrays_however_they_are_cut_into_chunks(local, monkeypatch, shape):
    monkeypatch.setattr(zarr, "CHUNK_BYTES", 32)
    array = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    state = {"dense": {"W": array, "w": array.astype(jnp.bfloat16)}, "_METADATA": array > 0}
    save(Checkpoints(local), 1, state)
    assert max(each.stat().st_size for each in local.glob("step-1/*/arrays/*/c*")) <= 32
    with ocp.StandardCheckpointer() as orbax:
        flat = orbax.restore(*local.glob("step-1/*/arrays"))
    assert list(flat) == ["_METADATA~0", "dense.W", "dense.w~2"]
    assert bits([*flat.values()]) == bits([*map(np.asarray, jax.tree.leaves(state))])
    assert bits(Checkpoints(local).restore(state)[0]) == bits(state)


@pytest.mark.parametrize("dtype", ["float32", "float8_e4m3fn"])
def test_shards_need_not_end_where_chunks_do(local, monkeypatch, dtype):
    monkeypatch.setattr(zarr, "CHUNK_BYTES", 40)
    array = jnp.arange(48).reshape(16, 3).astype(dtype)
    save(Checkpoints(local), 1, array)
    like = jax.ShapeDtypeStruct(array.shape, dtype, sharding=spread(4, "x"))
    restored, _ = Checkpoints(local).restore(like)
    assert (bits(restored), restored.sharding) == (bits(array), like.sharding)


def test_a_part_is_restored_without_reading_the_rest(local, monkeypatch):
    state, read, works = ADAM_STATE | {"key": jax.random.key(3)}, [], LocalFolder.read
    save(Checkpoints(local), 1, state)
    monkeypatch.setattr(LocalFolder, "read", lambda at, name: read.append(name) or works(at, name))
    part = {"params": PARAMS, "key": state["key"], "adam": [{"count": state["adam"][0].count}]}
    like = jax.eval_shape(lambda: part)
    with jax.transfer_guard("disallow"):
        restored, _ = Checkpoints(local).restore(like)
    assert bits(restored) == bits(part)
    assert {name.split("/")[1] for name in read if name.count("/") == 2} == {
        *("params.w", "key", "adam.0.count")
    }


@pytest.mark.parametrize(
    ("like", "complaint"),
    [
        (PARAMS, r"like has the leaf 'w'.*such as \['params.w'\].*keep the containers"),
        ({"params": {"w": jnp.zeros(4)}}, r"'params.w' is float32\[3\] in the checkpoint"),
        ({"a.b": 0}, "differ in how many leaves are named 'a.b'"),
    ],
)
def test_what_is_no_part_of_the_state_is_refused(local, like, complaint):
    save(Checkpoints(local), 1, {"params": PARAMS, "a": {"b": 1}, "a.b": 2})
    with pytest.raises(InvalidRequest, match=complaint):
        Checkpoints(local).restore(like)


def test_all_steps_lists_the_complete_ones_wherever_they_are(local, bucket, tmp_path):
    checkpoints = Checkpoints(local, keep=None, **bucket.hooks())
    assert checkpoints.all_steps() == []
    save(Checkpoints(tmp_path / "lost", upload_fn=bucket.upload), 10)
    save(Checkpoints(tmp_path / "lost", upload_fn=bucket.upload_half), 11)
    save(Checkpoints(local), 9)
    LocalFolder(local).write(f"step-12/copy-{'c' * 16}/unfinished", b"")
    assert checkpoints.all_steps() == [9, 10]


MEMORY = """
import sys
import numpy as np
from coordsvc_client.jax import Checkpoints
from tests.integration.training.checkpoints.support import save

checkpoints, size = Checkpoints(sys.argv[1]), 100 << 20
state = {name: np.ones(size, np.int8) for name in "abc"}
input("made\\n")
save(checkpoints, 1, state)
input("saved\\n")
restored = checkpoints.restore(state)
input("restored\\n")
"""


@pytest.mark.slow
def test_saving_and_restoring_hold_less_than_a_leaf_beside_the_states(local, python):
    process, peaks = python("-c", MEMORY, local), []
    for word in ("made", "saved", "restored"):
        process.expect(word)
        peaks.append(peak_memory(process) >> 20)
        process.go_on()
    assert peaks[1] - peaks[0] < 100
    assert 300 <= peaks[2] - peaks[0] < 400
