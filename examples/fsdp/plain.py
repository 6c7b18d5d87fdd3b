"""Trains a transformer in one process. Its arguments are a directory and the steps."""

import sys
from pathlib import Path

import jax
import model
from orbax import checkpoint as ocp

directory, steps = Path(sys.argv[1]).absolute(), int(sys.argv[2])
SHARDS = 6
new_state, gradients, update = model.functions()
state, batches = new_state(), model.Batches()
for index in range(steps):
    parts = [gradients(state["params"], batches[index * SHARDS + x], None) for x in range(SHARDS)]
    loss, grads = jax.tree.map(lambda *each: sum(each) / SHARDS, *parts)
    if index % 10 == 0:
        print(f"step {index}: loss {loss:.4f}")
    state = update(state, grads)

with ocp.CheckpointManager(directory) as manager:
    manager.save(steps, args=ocp.args.StandardSave(state))
