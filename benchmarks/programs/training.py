"""A worker of the training section: FIGURE SCRATCH. Task 0 prints the seconds that it measured."""

import asyncio
import json
import os
import resource
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import coordsvc_client
from coordsvc_client import SyncClient
from coordsvc_client.jax import Step, StepAborted, SyncStep, train, train_sync
from coordsvc_client.jax._data_parallel.data_plane import DataPlane
from coordsvc_client.jax._mesh.departures import DepartureWatch

MIB = 1 << 20
TURNS = 11
LEAVES = 10_000

Times = dict[str, list[float]]


def timed(work: Callable[..., object], *arguments: object) -> float:
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def measure_sum(client: SyncClient, scratch: str) -> Times:
    torch, gloo = import_module("torch"), import_module("torch.distributed")
    size = int(os.environ["COORDSVC_NUM_TASKS"])
    gloo.init_process_group("gloo", f"file://{scratch}/store", rank=client.task_id, world_size=size)
    ours, theirs = jnp.ones(16 * MIB), torch.ones(16 * MIB)
    times: Times = {"ours": [], "Gloo": []}

    def step_fn(state: Any, step: SyncStep) -> Any:
        for name, work in [
            ("ours", lambda: step.sum(ours).block_until_ready()),
            ("Gloo", lambda: gloo.all_reduce(theirs)),
        ]:
            gloo.barrier()
            times[name].append(timed(work) + timed(gloo.barrier))
        assert step.index or step.sum(ours)[-1].item() == theirs[-1].item() == size
        return state

    train_sync(client, 0, step_fn, 41)
    gloo.destroy_process_group()
    return {name: each[1:] for name, each in times.items()}


def measure_leaves(client: SyncClient, scratch: str) -> Times:
    """The first call of each includes its compilations."""
    tree = {f"{at}": jax.device_put(np.full((4, 1 + at % 40), at, "f")) for at in range(LEAVES)}
    update = jax.jit(lambda params, grads: jax.tree.map(lambda p, g: p - 0.1 * g, params, grads))
    times: Times = {"ours": [], "a jitted update": []}

    def step_fn(state: Any, step: SyncStep) -> Any:
        for name, work in zip(
            times, [lambda: step.sum(tree), lambda: update(tree, tree)], strict=True
        ):
            step.sum(0)  # The members start together.
            times[name].append(timed(lambda work: jax.block_until_ready(work()), work))
        return state

    train_sync(client, 0, step_fn, TURNS + 1)
    return times


def measure_copy(client: SyncClient, scratch: str) -> Times:
    """Task 0 is the joiner."""
    state = jax.block_until_ready([jnp.full(2 * MIB, 1.0 + each, "f") for each in range(32)])
    times: Times = {"ours": [], "TCP into new memory": [], "TCP into a used buffer": []}
    copy_state, peaks = DataPlane._copy_from, [resource.getrusage(0).ru_maxrss]

    def copy_timed(*arguments: Any) -> Any:
        began = time.perf_counter()
        copied = copy_state(*arguments)
        times["ours"].append(time.perf_counter() - began)
        return copied

    def join(turn: object) -> None:
        with coordsvc_client.connect_sync(job=f"copy-{turn}") as own:
            train_sync(own, state, lambda state, step: state, 2, start=own.task_id or 0)

    DataPlane._copy_from = copy_timed  # type: ignore[method-assign, assignment]
    join("memory")
    peaks.append(resource.getrusage(0).ru_maxrss)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        ports = client.barrier("ports", payload=b"%d" % listener.getsockname()[1]).payloads
        if client.task_id:
            link = socket.create_connection(("127.0.0.1", int(ports[0])))
        else:
            link = listener.accept()[0]
    used = np.ones(256 * MIB, np.uint8)

    def plain(buffer: Any) -> None:
        link.sendall(b"?")
        rest = buffer.data
        while rest:
            rest = rest[link.recv_into(rest) :]

    for turn in range(TURNS):
        join(turn)
        for name in list(times)[1:]:
            if client.task_id:
                link.recv(1)
                link.sendall(used.data)
            else:
                buffer = np.empty_like(used) if "new" in name else used
                times[name].append(timed(plain, buffer))
    if not client.task_id:
        times["growth"] = [(peaks[1] - peaks[0]) / 1024 / 256]
    return times


def measure_overhead(client: SyncClient, scratch: str) -> Times:
    """Sleeping stands for an accelerator's work, since the workers share a few cores."""
    shapes = [(64, 128), (128,), (128, 128), (128,), (128, 10), (10,)]
    params, steps = [jnp.ones(shape) for shape in shapes], 10
    gradient = jax.jit(lambda params: jax.tree.map(jnp.sin, params))
    update = jax.jit(lambda params, grads: jax.tree.map(jnp.subtract, params, grads))
    times: Times = {"train": [], "train_sync": [], "a plain loop": []}
    starts: list[float] = []

    def compute(params: Any) -> Any:
        starts.append(time.perf_counter())
        time.sleep(0.1)
        return gradient(params)

    async def step_fn(params: Any, step: Step) -> Any:
        return update(params, await step.sum(compute(params)))

    async def with_train(job: str) -> None:
        async with coordsvc_client.connect(job=job) as own:
            await train(own, params, step_fn, steps)

    def with_train_sync(job: str) -> None:
        with coordsvc_client.connect_sync(job=job) as own:
            train_sync(own, params, lambda p, step: update(p, step.sum(compute(p))), steps)

    def plain_loop(job: str) -> None:
        state = params
        for _ in range(steps):
            state = jax.block_until_ready(update(state, compute(state)))

    loops: list[Callable[[str], None]] = [
        lambda job: asyncio.run(with_train(job)),
        with_train_sync,
        plain_loop,
    ]
    for turn in range(TURNS // 2):
        for name, loop in zip(times, loops, strict=True):
            starts.clear()
            loop(f"{name}-{turn}")
            times[name].append((starts[-1] - starts[1]) / (steps - 2))
    return times


def measure_abort(client: SyncClient, scratch: str) -> Times:
    """Task 1 drops out, and keeps its sockets open, as a frozen process would."""
    watch = DepartureWatch.follow
    heard: list[float] = []
    times: list[float] = []

    def watch_timed(self: DepartureWatch, *arguments: Any) -> None:
        watch(self, *arguments)
        self._call.add_done_callback(lambda _: heard.append(time.perf_counter()))

    def step_fn(state: Any, step: SyncStep) -> Any:
        if step.world_size == 2 and client.task_id:
            time.sleep(0.1 + step.index / 1000)
            own.drop_out()
            time.sleep(0.3)
        try:
            return step.sum(state)
        except StepAborted:
            times.extend(time.perf_counter() - each for each in heard[-1:])
            raise

    DepartureWatch.follow = watch_timed  # type: ignore[method-assign, assignment]
    for turn in range(2 * TURNS):
        with (
            suppress(coordsvc_client.JobFinished),
            coordsvc_client.connect_sync(job=f"{turn}") as own,
        ):
            train_sync(own, jnp.ones(16 * MIB), step_fn, turn + 1, start=turn)
    return {"abort": times}


if __name__ == "__main__":
    with coordsvc_client.connect_sync() as client:
        measured = globals()[f"measure_{sys.argv[1]}"](client, sys.argv[2])
        if client.task_id == 0:
            print("times", json.dumps(measured))
