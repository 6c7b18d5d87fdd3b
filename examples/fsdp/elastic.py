"""Trains a transformer with FSDP in each group. Its arguments are a directory and the steps.

JAX_NUM_CPU_DEVICES=2 coordsvc run -n 4 --group-size 2 -- python elastic.py /tmp/fsdp 200
"""

import sys
from contextlib import suppress
from pathlib import Path

import model

from coordsvc_client import JobFinished, connect_sync
from coordsvc_client.jax import Checkpoints, Loader, distributed, train_sync

directory, steps = Path(sys.argv[1]).absolute(), int(sys.argv[2])
batches, saves = Loader(model.Batches(), shards=6), Checkpoints(directory, every=10)


def train(client):
    new_state, gradients, update = model.functions()

    def step_fn(state, step):
        loss, grads = step.accumulate(gradients, batches, state["params"])
        step.commit()
        if step.rank == step.group_rank == 0 and step.index % 10 == 0:
            line = f"step {step.index}: loss {loss:.4f}, in {step.world_size} groups"
            step.after_commit(lambda _: print(line))
        return update(state, grads)

    train_sync(client, new_state(), step_fn, steps, checkpoints=saves, join="background")


with suppress(JobFinished), connect_sync(preemption_signal="SIGTERM") as client:
    if client.group_size == 1:
        train(client)
    else:
        with distributed(client, "cpu:gloo,cuda:nccl"):
            train(client)
