"""`train` on integers, so that any split of the shards gives the same bits.

Its arguments are a directory and `step_timeout`. Until the file `hurry` is there, each step is
slower than the last, so that the run outlasts a test's faults.
"""

import asyncio
import os
import sys
import time
from pathlib import Path

import numpy as np

STEPS, SHARDS, PRIME = 150, 6, 1_000_003
START = np.arange(4096, dtype=np.int64)


def gradient(weights, index, shards):
    return sum((weights * (shard + 2) + index for shard in shards), np.zeros_like(weights))


def update(weights, total):
    return (np.roll(weights, 1) + total) % PRIME


def weights_of_a_plain_loop():
    weights = START
    for index in range(STEPS):
        weights = update(weights, gradient(weights, index, range(SHARDS)))
    return weights


def main(home, step_timeout):
    import coordsvc_client
    from coordsvc_client.jax import train, train_sync

    def compute(weights, step):
        if not (home / "hurry").exists():
            time.sleep(0.02 + 0.008 * step.index)
        return gradient(weights, step.index, step.shards(SHARDS))

    def step_sync(weights, step):
        return update(weights, step.sum(compute(weights, step)))

    async def step_async(weights, step):
        return update(weights, await step.sum(compute(weights, step)))

    async def run_async():
        async with coordsvc_client.connect(preemption_signal="SIGTERM") as client:
            return await train(client, START, step_async, STEPS, step_timeout=step_timeout)

    def run_sync():
        with coordsvc_client.connect_sync(preemption_signal="SIGTERM") as client:
            return train_sync(client, START, step_sync, STEPS, step_timeout=step_timeout)

    task = int(os.environ["COORDSVC_TASK_ID"])
    try:
        weights = run_sync() if task % 2 else asyncio.run(run_async())
    except coordsvc_client.Preempted:
        sys.exit("preempted")
    np.save(home / f"final-{task}.npy", weights)


if __name__ == "__main__":
    main(Path(sys.argv[1]), float(sys.argv[2]))
