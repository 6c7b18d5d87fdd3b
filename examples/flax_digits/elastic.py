"""Trains a Flax NNX model on digits until it stops improving. Its argument is a directory."""

import sys
from contextlib import suppress
from pathlib import Path

import jax
import optax
from flax import nnx
from model import CNN, VALIDATION, loss_fn, training_batches

from coordsvc_client import JobFinished, connect_sync
from coordsvc_client.jax import Checkpoints, Loader, train_sync

STEPS, MICROBATCHES, EVALUATE_EVERY = 1000, 4, 20
directory = Path(sys.argv[1]).absolute()
batches = Loader(training_batches(16), MICROBATCHES)
model = CNN(nnx.Rngs(0))
schedule = optax.warmup_cosine_decay_schedule(0, 0.01, 20, STEPS)
optimizer = nnx.Optimizer(model, optax.adamw(schedule), wrt=nnx.Param)
state = {"model": model, "optimizer": optimizer, "best": float("inf")}
evaluate = nnx.jit(loss_fn)


@nnx.jit
def gradients(model, batch, _key):
    rngs = nnx.Rngs(dropout=jax.random.key(batch["seed"]))
    loss, grads = nnx.value_and_grad(loss_fn)(model, batch, rngs)
    return loss, grads, nnx.state(model, nnx.BatchStat)


@nnx.jit
def update(model, optimizer, grads, statistics):
    nnx.update(model, statistics)
    optimizer.update(model, grads)


def step_fn(state, step):
    loss, grads, statistics = step.accumulate(gradients, batches, state["model"])
    update(state["model"], state["optimizer"], grads, statistics)
    if (done := step.index + 1) % EVALUATE_EVERY == 0:
        validation = float(evaluate(state["model"], VALIDATION))
        line = f"step {done}: loss {loss:.4f}, validation loss {validation:.4f}"
        if step.rank == 0:
            step.after_commit(lambda _: print(line))
        if validation > state["best"]:
            step.stop()
        state["best"] = validation
    return state


with suppress(JobFinished), connect_sync(preemption_signal="SIGTERM") as client:
    train_sync(client, state, step_fn, STEPS, checkpoints=Checkpoints(directory), join="background")
