"""Trains for ever, and notes each step that it begins: DIRECTORY JOIN [SAVE_EVERY]."""

import os
import sys
import time
from pathlib import Path
from typing import Any

import coordsvc_client
from benchmarks.programs.goodput import model
from benchmarks.steps import LOG, SHARDS, Begun
from coordsvc_client.jax import Checkpoints, Loader, SyncStep, train_sync

_batches = Loader(range(10**9), SHARDS)


def step_fn(state: Any, step: SyncStep) -> Any:
    grads = step.accumulate(model.gradient, _batches, state["params"])
    step.commit()
    return model.update(state, grads)


def main(directory: Path, join: Any, every: str = "") -> None:
    log = os.open(directory / LOG, os.O_WRONLY | os.O_APPEND)
    checkpoints = Checkpoints(directory / "checkpoints", every=int(every)) if every else None

    def noting(state: Any, step: SyncStep) -> Any:
        if not step.replaying:
            task = step.members[step.rank]
            begun = Begun(time.monotonic(), step.index, step.world_size, task, os.getpid())
            os.write(log, begun.line())
        return step_fn(state, step)

    with coordsvc_client.connect_sync() as client:
        train_sync(client, model.initial_state(), noting, None, checkpoints=checkpoints, join=join)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
