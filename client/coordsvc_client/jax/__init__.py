"""JAX training that goes on when any worker dies.

    loader = Loader(batches, shards=8)

    async def step_fn(state, step):
        grads = await step.accumulate(grad, loader, state.params)  # grad(params, batch, key)
        return update(state, grads)

    state = await train(client, state, step_fn, steps=1000)

`train_sync` is the same, blocking. `train_ps` trains asynchronously, with parameter servers,
and `train_diloco` over slow links. `distributed` is for programs that use JAX's own collectives
instead. This package uses only the public API of `coordsvc_client`.
"""

from coordsvc_client.jax._checkpoints import Checkpoints
from coordsvc_client.jax._distributed.life_cycle import distributed
from coordsvc_client.jax._errors import CheckpointError, StepAborted
from coordsvc_client.jax._inner_step import InnerStep
from coordsvc_client.jax._loader import Loader
from coordsvc_client.jax._ps_step import PsStep, PsView, SyncPsStep, SyncPsView
from coordsvc_client.jax._step import Step, SyncStep
from coordsvc_client.jax._table import Table
from coordsvc_client.jax._train import train, train_sync
from coordsvc_client.jax._train_diloco import train_diloco, train_diloco_sync
from coordsvc_client.jax._train_ps import train_ps, train_ps_sync

__all__ = [
    "CheckpointError",
    "Checkpoints",
    "InnerStep",
    "Loader",
    "PsStep",
    "PsView",
    "Step",
    "StepAborted",
    "SyncPsStep",
    "SyncPsView",
    "SyncStep",
    "Table",
    "distributed",
    "train",
    "train_diloco",
    "train_diloco_sync",
    "train_ps",
    "train_ps_sync",
    "train_sync",
]
