"""Trains a dropout MLP on the digits, and kills itself at the points that the test arms.

Its argument is a directory that it shares with the test:

    digits.npz        the data
    armed/POINT       whoever gets to that point first moves this file to fired/, and dies
    allowance         past this step it slows down, so that the run outlasts the test's faults
    final-TASK.npz    its weights at the end
"""

import asyncio
import math
import os
import shutil
import signal
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import coordsvc_client
from coordsvc_client.jax import Checkpoints, train, train_sync
from coordsvc_client.jax._checkpoint.format import writing
from coordsvc_client.jax._lockstep import plane
from coordsvc_client.jax._mesh import copy as _copy
from coordsvc_client.jax._mesh import records, senders

HOME, STEPS, EVERY = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
TASK = int(os.environ["COORDSVC_TASK_ID"])
JOIN = os.environ.get("JOIN", "blocking")
# A joiner in the background needs the others to make steps.
SHARDS, LONGEST_STEP = 6, 1.0 if JOIN == "background" else math.inf
with np.load(HOME / "digits.npz") as data:
    IMAGES, LABELS = data["images"], data["labels"]


def pass_point(point):
    for name in (point, f"{point}-{TASK}"):
        for number in (signal.SIGKILL, signal.SIGSTOP):
            with suppress(FileNotFoundError):
                (HOME / "armed" / f"{number.name} {name}").rename(
                    HOME / "fired" / f"{point} {TASK} {time.monotonic_ns()}"
                )
                os.kill(os.getpid(), number)


def watch(owner, name, point, nth_call):
    """Puts a point before every `nth_call` of a function."""
    function, calls = getattr(owner, name), [0]

    def watched(*arguments):
        calls[0] += 1
        if calls[0] % nth_call == 0:
            pass_point(point)
        return function(*arguments)

    setattr(owner, name, watched)


# Each lies inside its transfer: some of the data has moved by then, and some has not.
watch(senders.InlineSender, "fill", "mid-sum", 2)
watch(_copy, "empty", "mid-copy-in", 4)
watch(_copy, "bytes_of", "mid-copy-out", 4)
watch(records, "bytes_of", "mid-totals", 1)
watch(plane, "differing_leaves", "at-comparison", 1)
watch(writing, "leaf_files", "mid-save", 4)


def upload(local_dir, step):
    def copy_file(source, target):
        shutil.copy(source, target)
        pass_point("mid-upload")

    target = HOME / "bucket" / str(step)
    shutil.copytree(local_dir, target, copy_function=copy_file, dirs_exist_ok=True)


def download(local_dir, step):
    shutil.copytree(HOME / "bucket" / str(step), local_dir, dirs_exist_ok=True)


def initial_state():
    random = np.random.default_rng(TASK)  # Differs by worker: all must start from task 0's.
    mesh = Mesh(np.array(jax.devices()), ("x",))

    def weights(shape, *axes):
        values = random.normal(0, 0.1, shape).astype(np.float32)
        return jax.device_put(values, NamedSharding(mesh, PartitionSpec(*axes)))

    params = {
        "hidden": weights((64, 64), None, "x"),
        "hidden bias": weights(64, "x"),
        "out": weights((64, 10), "x"),
        "out bias": weights(10),
    }
    return {"params": params, "momentum": jax.tree.map(jnp.zeros_like, params)}


@jax.jit
def add_gradient(total, params, images, labels, key):
    def loss(params):
        hidden = jnp.tanh(images @ params["hidden"] + params["hidden bias"])
        hidden *= jax.random.bernoulli(key, 0.8, hidden.shape) / 0.8
        odds = jax.nn.log_softmax(hidden @ params["out"] + params["out bias"])
        return -(odds * jax.nn.one_hot(labels, 10)).sum(axis=1).mean() / SHARDS

    return jax.tree.map(jnp.add, total, jax.grad(loss)(params))


@partial(jax.jit, donate_argnums=0)
def update(state, grads):
    momentum = jax.tree.map(lambda old, grad: 0.9 * old + grad, state["momentum"], grads)
    params = jax.tree.map(lambda old, push: old - 0.05 * push, state["params"], momentum)
    return {"params": params, "momentum": momentum}


def gradient(state, step):
    if step.replaying:
        pass_point("mid-replay")
    with suppress(FileNotFoundError):
        if (ahead := step.index - int((HOME / "allowance").read_text())) > 0 and not step.replaying:
            time.sleep(min(0.05 * 1.5**ahead, LONGEST_STEP))
    total = jax.tree.map(jnp.zeros_like, state["params"])
    for shard in step.shards(SHARDS):
        rows = np.random.default_rng([step.index, shard]).integers(0, len(LABELS), 16)
        total = add_gradient(total, state["params"], IMAGES[rows], LABELS[rows], step.key(shard))
    return total


async def step_async(state, step):
    grads = await step.sum(gradient(state, step))
    await step.commit()
    pass_point("after-commit")
    return update(state, grads)


def step_sync(state, step):
    grads = step.sum(gradient(state, step))
    step.commit()
    pass_point("after-commit")
    return update(state, grads)


async def main_async(options):
    async with coordsvc_client.connect(preemption_signal="SIGTERM") as client:
        return await train(client, initial_state(), step_async, **options)


def main_sync(options):
    with coordsvc_client.connect_sync(preemption_signal="SIGTERM") as client:
        return train_sync(client, initial_state(), step_sync, **options)


options = {"steps": STEPS, "seed": 11, "verify_every": 10, "on_divergence": "fail", "join": JOIN}
if EVERY:
    (HOME / "bucket").mkdir(exist_ok=True)
    options["checkpoints"] = Checkpoints(
        os.environ.get("LOCAL_DIRECTORY", HOME / "local"),
        EVERY,
        2,
        upload,
        download_fn=download,
        list_fn=lambda: [each.name for each in (HOME / "bucket").iterdir()],
        delete_fn=lambda step: shutil.rmtree(HOME / "bucket" / str(step)),
    )
try:
    final = main_sync(options) if TASK % 2 else asyncio.run(main_async(options))
except coordsvc_client.Preempted:
    sys.exit("preempted")
assert len(final["params"]["hidden"].addressable_shards) == jax.device_count()
np.savez(HOME / f"final-{TASK}.npz", **final["params"])
