"""The same trainer under torchft's `Manager`: DIRECTORY LIGHTHOUSE TASK [tuned].

It runs the same jitted functions, so its sizes, its compilation and its work in a step are the
same. torchft forms the quorum, sums over Gloo, votes, and heals a joiner over HTTP.
"""

import os
import socket
import sys
import time
from datetime import timedelta
from importlib import import_module
from itertools import count
from pathlib import Path
from typing import Any

import jax

from benchmarks.programs.goodput import model
from benchmarks.steps import LOG, SHARDS, Begun

_LOOPBACK = "127.0.0.1"


def main(directory: Path, lighthouse: str, task: str, tuned: str = "") -> None:
    socket.gethostname = lambda: _LOOPBACK  # Its HTTP transport has no other way to be told.
    torch, torchft = import_module("torch"), import_module("torchft")
    log = os.open(directory / LOG, os.O_WRONLY | os.O_APPEND)
    state, key = model.initial_state(), jax.random.key(int(task))
    if tuned:  # It compiles before the others know of it.
        state = jax.block_until_ready(model.update(state, model.gradient(state["params"], 0, key)))

    def state_dict() -> Any:
        return [torch.from_dlpack(each) for each in jax.tree.leaves(state)]

    def load_state_dict(tensors: Any) -> None:
        nonlocal state
        arrays = [jax.device_put(each.numpy()) for each in tensors]
        state = jax.tree.unflatten(jax.tree.structure(state), arrays)

    store = torch.distributed.TCPStore(_LOOPBACK, 0, is_master=True, wait_for_workers=False)
    # A survivor may wait in Gloo until this has passed, and the default outlasts two kills.
    group = torchft.ProcessGroupGloo(timedelta(seconds=5 if tuned else 10))
    manager = torchft.Manager(
        group,
        load_state_dict,
        state_dict,
        min_replica_size=SHARDS,
        world_size_mode=torchft.manager.WorldSizeMode.FIXED_WITH_SPARES,
        rank=0,
        world_size=1,
        store_addr=_LOOPBACK,
        store_port=store.port,
        lighthouse_addr=f"http://{lighthouse}",
        replica_id=task,
        hostname=_LOOPBACK,
    )
    bucket = torch.zeros(len(state["params"]), *state["params"][0].shape)
    for turn in count():
        began = time.monotonic()
        manager.start_quorum()
        grads = model.gradient(state["params"], 0, jax.random.fold_in(key, turn))
        # One bucket that is used again, as in DDP. A call for each leaf takes twice as long.
        torch.stack([torch.from_dlpack(each) for each in grads], out=bucket)
        manager.allreduce(bucket).wait()
        grads = [jax.device_put(each.numpy()) for each in bucket]
        size = 0 if manager.errored() else group.size()
        os.write(log, Begun(began, manager.current_step(), size, int(task), os.getpid()).line())
        if manager.should_commit():
            state = jax.block_until_ready(model.update(state, grads))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
