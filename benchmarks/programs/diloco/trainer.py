"""Trains until it is killed: DIRECTORY PLAN METHOD, which is train_diloco or train."""

import json
import os
import sys
import time
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

import coordsvc_client
from benchmarks.programs.diloco.plan import LEAF_SHAPE, Accelerator, Plan
from coordsvc_client import jax as training


@partial(jax.jit, donate_argnums=0)
def _descend(params: Any, target: float) -> Any:
    return [each + 0.01 * (target - each) for each in params]


def main(directory: str, plan: Plan, method: str) -> None:
    task = int(os.environ["COORDSVC_TASK_ID"])
    accelerator = Accelerator(directory, task, plan)
    keys = jax.random.split(jax.random.key(0), plan.leaves)
    params = [jax.random.normal(each, LEAF_SHAPE) for each in keys]

    def inner_fn(params: Any, local_state: Any, step: Any) -> Any:
        with accelerator.step(step.index, step.world_size, step.replaying):
            return jax.block_until_ready(_descend(params, float(task))), local_state

    def step_fn(params: Any, step: training.SyncStep) -> Any:
        with accelerator.step(step.index, step.world_size):
            grads = jax.block_until_ready([each - task for each in params])
        began = time.monotonic()
        grads = jax.block_until_ready(step.sum(grads))
        print("summed", time.monotonic() - began)
        return [each - 0.01 * grad for each, grad in zip(params, grads, strict=True)]

    with coordsvc_client.connect_sync() as client:
        if method == "train":
            training.train_sync(client, params, step_fn, None)
            return
        moments = [jnp.ones_like(each) for each in params * plan.moments]
        training.train_diloco_sync(
            *(client, params, moments, inner_fn, 10**5 * plan.window),
            sync_every=plan.window * plan.fragments,
            fragments=plan.fragments,
            delay=plan.delay,
            compress=plan.compress,
            pace=plan.pace,
        )


if __name__ == "__main__":
    main(sys.argv[1], Plan(*json.loads(sys.argv[2])), sys.argv[3])
