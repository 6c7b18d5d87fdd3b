"""Trains until it is killed: DIRECTORY SLOWNESS OPTIONS.

The options are those of `train_diloco_sync`, as JSON, or null for the synchronous `train_sync`.
"""

import json
import sys
import time
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

import coordsvc_client
from benchmarks.programs.diloco import plan
from coordsvc_client import jax as training


@partial(jax.jit, donate_argnums=0)
def _descend(params: Any, target: float) -> Any:
    return [each + 0.01 * (target - each) for each in params]


def main(directory: str, slowness: int, options: dict[str, Any] | None) -> None:
    keys = jax.random.split(jax.random.key(0), plan.LEAVES)
    params = [jax.random.normal(each, plan.LEAF_SHAPE) for each in keys]

    def inner_fn(params: Any, local_state: Any, step: Any) -> Any:
        with accelerator.step(step.index, step.world_size, step.replaying):
            return jax.block_until_ready(_descend(params, float(client.task_id))), local_state

    def step_fn(params: Any, step: training.SyncStep) -> Any:
        with accelerator.step(step.index, step.world_size):
            grads = jax.block_until_ready([each - client.task_id for each in params])
        began = time.monotonic()
        grads = jax.block_until_ready(step.sum(grads))
        print("summed", began, time.monotonic())
        return [each - 0.01 * grad for each, grad in zip(params, grads, strict=True)]

    with coordsvc_client.connect_sync() as client:
        accelerator = plan.Accelerator(directory, client.task_id, slowness)
        if options is None:
            training.train_sync(client, params, step_fn, None)
        else:
            # As large as AdamW's, since a joiner copies it.
            moments = [jnp.ones_like(each) for each in params * 2]
            shared = {"sync_every": plan.SYNC_EVERY, "fragments": plan.FRAGMENTS}
            options |= shared | {"delay": plan.DELAY}
            training.train_diloco_sync(client, params, moments, inner_fn, 10**6, **options)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), json.loads(sys.argv[3]))
