"""Data-parallel JAX training that goes on when any worker dies.

    async def step_fn(state, step):
        grads = zeros_like(state.params)
        for shard in step.shards(8):
            grads = add(grads, grad(state.params, batch(step.index, shard), step.key(shard)))
        return update(state, await step.sum(grads))

    state = await train(client, state, step_fn, steps=1000)

`train_sync` is the same, blocking. `distributed` is for programs that use JAX's own collectives
instead. This package uses only the public API of `coordsvc_client`.
"""

from coordsvc_client.jax._checkpoints import Checkpoints
from coordsvc_client.jax._distributed.life_cycle import distributed
from coordsvc_client.jax._errors import CheckpointError, StepAborted
from coordsvc_client.jax._step import Step, SyncStep
from coordsvc_client.jax._train import train, train_sync

__all__ = [
    "CheckpointError",
    "Checkpoints",
    "Step",
    "StepAborted",
    "SyncStep",
    "distributed",
    "train",
    "train_sync",
]
