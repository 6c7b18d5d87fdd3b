"""A worker that trains, and holds still wherever the test is to strike."""

import os
import threading
import time

import numpy as np

import coordsvc_client

STEPS, SHARDS, WORKERS = 30, 6, 3
HOLDS = {10: 0, 20: 1}
"""At these steps, these tasks wait for their death."""


def gradient(weights, index, shard):
    inputs = np.random.default_rng([index, shard]).normal(size=(8, 3))
    return inputs.T @ (inputs @ (weights - [2, -3, 0.5])) / (8 * SHARDS)


def undisturbed():
    weights = np.zeros(3)
    for index in range(STEPS):
        weights = weights - 0.05 * sum(gradient(weights, index, each) for each in range(SHARDS))
    return weights


def step_fn(weights, step):
    if HOLDS.get(step.index) == client.task_id and client.kv.increment(f"{step.index}") == 1:
        print(f"holding at step {step.index}: process {os.getpid()} of the actor {os.getppid()}")
        threading.Event().wait()
    parts = (gradient(weights, step.index, each) for each in step.shards(SHARDS))
    total = step.sum(sum(parts, np.zeros(3)))
    if step.world_size < WORKERS:
        print(f"step {step.index} ran on {step.members}")
        client.kv.set(f"ran without one/{step.index}", b"", overwrite=True)
        while not all(map(has_arrived, client.status().tasks.values())):
            time.sleep(0.05)  # However slow a restart is, the job must not end without it.
    return weights - 0.05 * total


def has_arrived(task):
    return task.state == "synced" or task.waiting_at == "begin_loop"


if __name__ == "__main__":
    from coordsvc_client.jax import train_sync

    with coordsvc_client.connect_sync() as client:
        if client.incarnation > 1:  # However quick a restart is, the others go on without it.
            (index,) = [index for index, task_id in HOLDS.items() if task_id == client.task_id]
            client.kv.get(f"ran without one/{index}")
        print("weights", *train_sync(client, np.zeros(3), step_fn, STEPS))
