"""A worker of the groups section: FIGURE SCRATCH. Task 0 prints what it measured."""

import json
import os
import signal
import sys
import time
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

import coordsvc_client
from coordsvc_client import SyncClient
from coordsvc_client.jax import SyncStep, distributed, train_sync
from coordsvc_client.jax._mesh.links import Link

ELEMENTS, SUMS, KILLS = 16 << 20, 20, 6

Figures = dict[str, list[float]]


def _ones(size: int, *spec: str) -> Any:
    home = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("x",)), jax.P(*spec))
    return jax.block_until_ready(jnp.ones(size, device=home))


def measure_sums(client: SyncClient, scratch: Path) -> Figures:
    arrays = {"sharded": _ones(ELEMENTS, "x"), "replicated": _ones(ELEMENTS)}
    figures: Figures = {f"{name} {unit}": [] for name in arrays for unit in ("seconds", "bytes")}
    sent, send_some = [0], Link.send_some

    def counting(link: Link, data: memoryview) -> int:
        count = send_some(link, data)
        sent[0] += count
        return count

    def step_fn(state: int, step: SyncStep) -> int:
        for name, array in arrays.items():
            step.sum(0)  # All start together, and the time runs until all have ended.
            began, before = time.perf_counter(), sent[0]
            step.sum(array).block_until_ready()
            step.sum(0)
            figures[f"{name} seconds"].append(time.perf_counter() - began)
            figures[f"{name} bytes"].append(sent[0] - before)
        return state

    Link.send_some = counting  # type: ignore[method-assign, assignment]
    train_sync(client, 0, step_fn, 2 + SUMS)
    return {name: each[2:] for name, each in figures.items()}


def measure_stalls(client: SyncClient, scratch: Path) -> Figures:
    """Group 1's processes take turns to die, while group 0 waits for them in a sum."""
    mark, stalls = scratch / "killed", []
    steps: list[tuple[int, int]] = []
    gradient = _ones(1 << 18, "x")

    def step_fn(state: Any, step: SyncStep) -> Any:
        if step.world_size == 1 and steps[-1] == (step.index, 2):
            stalls.append(time.monotonic() - float(mark.read_text()))
        steps.append((step.index, step.world_size))
        if client.group == 1 and len(steps) == 5 and client.incarnation % 2 == client.group_rank:
            time.sleep(0.2)
            mark.write_text(str(time.monotonic()))
            os.kill(os.getpid(), signal.SIGKILL)
        if len(stalls) == KILLS:
            step.stop()
        total = step.sum(gradient)
        time.sleep(0.05)
        return state + total

    train_sync(client, _ones(1 << 18, "x"), step_fn, None)
    return {"stalls": stalls}


if __name__ == "__main__":
    with (
        suppress(coordsvc_client.JobFinished),
        coordsvc_client.connect_sync() as own,
        distributed(own, "gloo") if own.group_size > 1 else nullcontext(),
    ):
        measured = globals()[f"measure_{sys.argv[1]}"](own, Path(sys.argv[2]))
        if own.task_id == 0:
            print("figures", json.dumps(measured))
