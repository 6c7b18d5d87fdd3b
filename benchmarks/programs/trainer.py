"""A worker that trains for ever, and notes each step that it begins: DIRECTORY CHECKPOINT_EVERY."""

import asyncio
import os
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp

import coordsvc_client
from benchmarks.steps import LOG, STATE_BYTES, STEP_SECONDS, Begun
from coordsvc_client.jax import Checkpoints, Step, train

gradient = jax.jit(jnp.sin)
update = jax.jit(lambda params, grads: params - grads / 1000)


async def main(directory: Path, every: int) -> None:
    log = os.open(directory / LOG, os.O_WRONLY | os.O_APPEND)
    checkpoints = Checkpoints(directory / "checkpoints", every=every)
    params = jnp.ones(STATE_BYTES // 4, jnp.float32)

    async def step_fn(params: jax.Array, step: Step) -> jax.Array:
        task = step.members[step.rank]
        os.write(
            log, Begun(time.monotonic(), step.index, step.world_size, task, os.getpid()).line()
        )
        time.sleep(STEP_SECONDS)  # Like an accelerator, it takes no core and cannot be cut short.
        return jnp.asarray(update(params, await step.mean(gradient(params))))

    async with coordsvc_client.connect() as client:
        await train(client, params, step_fn, 10**9, checkpoints=checkpoints)


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1]), int(sys.argv[2])))
