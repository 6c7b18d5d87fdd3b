"""Trains a small language model with DiLoCo. Its arguments are a directory and the steps.

coordsvc run -n 4 -- python examples/diloco/train.py checkpoints 2500
"""

import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import jax
import model
import optax

from coordsvc_client import JobFinished, connect_sync
from coordsvc_client.jax import Checkpoints, train_diloco_sync

directory, steps = Path(sys.argv[1]).absolute(), int(sys.argv[2])
SYNC_EVERY = 50  # It must divide the steps.
optimizer = model.new_optimizer(steps, rate=0.0025)


@partial(jax.jit, donate_argnums=(0, 1))
def train_step(params, moments, batch):
    loss, grads = jax.value_and_grad(model.loss)(params, batch)
    changes, moments = optimizer.update(grads, moments, params)
    return optax.apply_updates(params, changes), moments, loss


def inner_fn(params, moments, step):
    params, moments, loss = train_step(params, moments, model.batch(step.batch_index))
    if step.index % SYNC_EVERY == 0 and step.rank == 0 and not step.replaying:
        print(f"step {step.index}: loss {loss:.4f}, members {step.members}")
    return params, moments


with suppress(JobFinished), connect_sync(preemption_signal="SIGTERM") as client:
    params = model.new_params()
    params = train_diloco_sync(
        client,
        params,
        optimizer.init(params),
        inner_fn,
        steps,
        sync_every=SYNC_EVERY,
        compress="int8",
        checkpoints=Checkpoints(directory),
    )
    print(f"held-out loss {model.held_out_loss(params):.4f}")
