"""A JAX process that plays the story that its argument names."""

import asyncio
import itertools
import os
import signal
import sys
import time
import warnings
from contextlib import contextmanager, suppress
from pathlib import Path

import jax
import numpy as np
from jax.experimental import multihost_utils

from coordsvc_client import Preempted, connect, connect_sync
from coordsvc_client.jax import distributed

ORIGINAL = ZeroDivisionError("the original error")


def add_up():
    total = multihost_utils.process_allgather(np.int32(jax.process_index() + 1)).sum()
    print(
        f"process {jax.process_index()} of {jax.process_count()} has the sum {total} "
        f"over {jax.config.jax_cpu_collectives_implementation}"
    )


@contextmanager
def expecting_the_original():
    try:
        yield
    except ZeroDivisionError as error:
        if error is not ORIGINAL:
            raise
        assert not jax.distributed.is_initialized()
        print("left with the original error")


def resources():
    """This process's sockets, and those of its threads that bear XLA's name."""
    sockets, threads = set(), set()
    for entry in Path("/proc/self/fd").glob("*"):
        with suppress(OSError):
            sockets |= {link for link in [str(entry.readlink())] if link.startswith("socket")}
    for entry in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):
            if "XLA" in entry.read_text():
                threads.add(entry)
    return sockets, threads


@contextmanager
def counting_leaks():
    before = resources()

    def check_some_are_held():
        held = [now - then for now, then in zip(resources(), before, strict=True)]
        assert all(held) or not Path("/proc/self").exists(), held

    yield check_some_are_held
    deadline = time.monotonic() + 30
    while True:  # gRPC closes its sockets in the background.
        sockets, threads = (now - then for now, then in zip(resources(), before, strict=True))
        if not (sockets or threads) or time.monotonic() > deadline:
            break
        time.sleep(0.05)
    print(f"left {len(sockets)} sockets and {len(threads)} of JAX's threads")


def fork_a_loader():
    with warnings.catch_warnings(action="ignore"):
        child = os.fork()
    if child == 0:
        os.kill(os.getpid(), signal.SIGTERM)
        os._exit(0)
    if os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGTERM:
        print("a forked child died of SIGTERM")


def step_until_preempted(client):
    print("ready for SIGTERM")
    for step in itertools.count():
        multihost_utils.sync_global_devices("step")
        if multihost_utils.reached_preemption_sync_point(step):
            break
        time.sleep(0.01)
    print(f"JAX agreed to save; notice: {client.preemption_notice is not None}")


def blocking():
    with connect_sync(preemption_signal="SIGTERM") as client:
        jax.config.update("jax_cpu_collectives_implementation", "mpi")
        with counting_leaks() as check, expecting_the_original(), distributed(client, "GLOO"):
            add_up()
            check()
            raise ORIGINAL
        with distributed(client, "gloo"):
            fork_a_loader()
            step_until_preempted(client)


async def awaiting():
    async with connect(preemption_signal="SIGTERM") as client:
        with counting_leaks() as check, expecting_the_original():
            async with distributed(client, "cpu:gloo, cuda:nccl"):
                add_up()
                check()
                raise ORIGINAL
        async with distributed(client):
            fork_a_loader()
            step_until_preempted(client)
        add_up()


def wait_inside():
    add_up()
    input("inside\n")


def stay():
    with connect_sync() as client, distributed(client):
        wait_inside()


def outlive():
    with connect_sync() as client:
        with expecting_the_original(), distributed(client, shutdown_timeout=None):
            wait_inside()
            raise ORIGINAL
        with distributed(client):
            print("entered again")


def give_up():
    with connect_sync() as client, distributed(client, shutdown_timeout=0.1):
        wait_inside()
        raise ORIGINAL


async def be_cancelled():
    async with connect(job="cancelled") as client:
        with suppress(TimeoutError):
            async with asyncio.timeout(None) as deadline, distributed(client):
                deadline.reschedule(0)
                await asyncio.Event().wait()
        print(f"cancelled; initialized: {jax.distributed.is_initialized()}")


def other_orders():
    """SIGTERM before JAX, JAX before the client, and then JAX with no handler of Python's."""
    asyncio.run(be_cancelled())
    with suppress(Preempted), connect_sync(job="early", preemption_signal="SIGTERM") as client:
        signal.raise_signal(signal.SIGTERM)
        with distributed(client):
            step_until_preempted(client)
        print("JAX heard a SIGTERM from before the block")
    with connect_sync(job="outer") as outer:
        with distributed(outer), suppress(Preempted):
            with connect_sync(preemption_signal="SIGTERM") as client:
                os.kill(os.getpid(), signal.SIGTERM)
                step_until_preempted(client)
            os.kill(os.getpid(), signal.SIGTERM)  # JAX's handler is back, so this is survived.
        with distributed(outer):
            jax.distributed.shutdown()  # Leaves nothing for the exit to do.
        print("left a block with no handler of Python's")
        os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    try:
        if coroutine := globals()[sys.argv[1]]():
            asyncio.run(coroutine)
    except Preempted:
        print("Preempted")
