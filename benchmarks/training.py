"""What `coordsvc_client.jax` costs, each beside its yardstick, in the same processes and in turns.

sum       step.sum of 64 MiB, against PyTorch's Gloo (the bench extra)
copy      a joiner's copy of 256 MiB, against a plain TCP socket
overhead  a 100 ms step of a small model under train, against the same step in a plain loop
abort     from wait_departure's return until a sum that waits for the departed member raises
"""

import asyncio
import json
import os
import resource
import socket
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from coordsvc_client.jax._data_parallel.watch import DepartureWatch

import coordsvc_client
from benchmarks.arguments import one_of, parser_for
from benchmarks.processes import Processes
from coordsvc_client import SyncClient
from coordsvc_client.jax import Step, StepAborted, SyncStep, train, train_sync
from coordsvc_client.jax._data_parallel import group

MIB = 1 << 20
TURNS = 11
FIGURES = ("sum", "copy", "overhead", "abort")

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

    train_sync(client, 0, step_fn, 61)
    gloo.destroy_process_group()
    return {name: each[1:] for name, each in times.items()}


def measure_copy(client: SyncClient, scratch: str) -> Times:
    """Task 0 is the joiner."""
    state = jax.block_until_ready([jnp.full(2 * MIB, 1.0 + each, "f") for each in range(32)])
    times: Times = {"ours": [], "TCP into new memory": [], "TCP into a used buffer": []}
    copy_state, peaks = group.Group.copy_state, [resource.getrusage(0).ru_maxrss]

    def copy_timed(*arguments: Any) -> Any:
        began = time.perf_counter()
        copied = copy_state(*arguments)
        times["ours"].append(time.perf_counter() - began)
        return copied

    def join(turn: object) -> None:
        with coordsvc_client.connect_sync(job=f"copy-{turn}") as own:
            train_sync(own, state, lambda state, step: state, 2, start=own.task_id or 0)

    group.Group.copy_state = copy_timed  # type: ignore[method-assign, assignment]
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
    watch = DepartureWatch.__init__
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

    DepartureWatch.__init__ = watch_timed  # type: ignore[method-assign, assignment]
    for turn in range(2 * TURNS):
        with (
            suppress(coordsvc_client.JobFinished),
            coordsvc_client.connect_sync(job=f"{turn}") as own,
        ):
            train_sync(own, jnp.ones(16 * MIB), step_fn, turn + 1, start=turn)
    return {"abort": times}


def worker(kind: str, scratch: str) -> None:
    with coordsvc_client.connect_sync() as client:
        times = globals()[f"measure_{kind}"](client, scratch)
        if client.task_id == 0:
            print("times", json.dumps(times))


def run(kind: str, size: int) -> Times:
    print(f"{kind}, workers: {size}")
    with tempfile.TemporaryDirectory() as scratch, Processes(600) as processes:
        program = ("-m", "benchmarks.training", "--worker", kind, scratch)
        launcher = processes.launch(size, "--max-restarts=0", worker=program)
        times: Times = json.loads(launcher.expect("times"))
        launcher.finish()
    return times


def show_throughput(times: Times, mebibytes: int) -> None:
    for name, each in times.items():
        rates = [mebibytes / seconds for seconds in each]
        ratio = statistics.median(each) / statistics.median(times["ours"])
        print(
            f"  {name:<24} {statistics.median(rates):6.0f} MiB/s "
            f"({min(rates):.0f} to {max(rates):.0f})",
            "" if name == "ours" else f" ours is {ratio:.2f}x",
        )


def show_overhead(times: Times) -> None:
    for name, each in times.items():
        added = statistics.median(each) / statistics.median(times["a plain loop"]) - 1
        spread = f"{min(each) * 1000:.1f} to {max(each) * 1000:.1f}"
        print(f"  {name:<24} {statistics.median(each) * 1000:6.1f} ms ({spread})  {added:+.1%}")


def main() -> None:
    parser = parser_for("python -m benchmarks.training", __doc__)
    add = parser.add_argument
    add("figures", type=one_of(FIGURES), nargs="*", metavar="FIGURE", help="(default: all)")
    chosen = parser.parse_args().figures or FIGURES
    for size in (2, 4) if "sum" in chosen else ():
        show_throughput(run("sum", size), 64)
    if "copy" in chosen:
        copies = run("copy", 2)
        print(f"  the joiner's peak memory grew by {copies.pop('growth')[0]:.2f} states")
        show_throughput(copies, 256)
    for size in (1, 2, 4) if "overhead" in chosen else ():
        show_overhead(run("overhead", size))
    if "abort" in chosen:
        delays = [each * 1000 for each in run("abort", 2)["abort"]]
        print(f"  median {statistics.median(delays):.0f} ms, at most {max(delays):.0f} ms")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--worker"]:
        worker(*sys.argv[2:])
    else:
        main()
