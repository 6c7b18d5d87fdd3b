"""Fine-tunes distilgpt2 in bfloat16 with AdamW. Its arguments are a directory and the steps."""

import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import jax
import model
import optax

from coordsvc_client import JobFinished, connect_sync
from coordsvc_client.jax import Checkpoints, Loader, train_sync

directory, steps = Path(sys.argv[1]).absolute(), int(sys.argv[2])
MICROBATCHES = 2
batches = Loader(model.text_batches(rows=1, length=64), MICROBATCHES)
optimizer = optax.adamw(1e-4, b2=0.95)  # In bfloat16, 0.999 would round to 1.


def initial_state():
    params = model.pretrained()
    return {"params": params, "moments": optimizer.init(params)}


@jax.jit
def gradients(params, batch, _key):
    return jax.value_and_grad(model.loss)(params, batch)


@partial(jax.jit, donate_argnums=0)
def update(state, grads):
    changes, moments = optimizer.update(grads, state["moments"], state["params"])
    return {"params": optax.apply_updates(state["params"], changes), "moments": moments}


def step_fn(state, step):
    loss, grads = step.accumulate(gradients, batches, state["params"])
    step.commit()  # The step counts from here on, so the old state may be donated.
    if step.rank == 0:
        step.after_commit(lambda _: print(f"step {step.index}: loss {loss:.4f}"))
    return update(state, grads)


with suppress(JobFinished), connect_sync(preemption_signal="SIGTERM") as client:
    saves = Checkpoints(directory)
    train_sync(client, initial_state(), step_fn, steps, checkpoints=saves, join="background")
