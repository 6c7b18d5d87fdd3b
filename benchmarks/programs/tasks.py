"""Some of a job's tasks, a thread or coroutine each: SYSTEM WORKLOAD ADDRESSES FIRST STOP TASKS.

The job's tasks are spread over the comma-separated addresses in equal blocks.
"""

import asyncio
import ctypes
import sys
import threading
import time
from collections.abc import Iterator
from importlib import import_module
from queue import SimpleQueue
from typing import Any

from benchmarks.passages import passages
from benchmarks.programs.orders import await_start, die, orders
from benchmarks.systems import SYSTEMS, Workload


def uses_ordered(system: Any, times: list[list[float]]) -> Iterator[range]:
    """Each task must leave its times in `times`."""
    for uses, _ in orders(passages=lambda: passages(times), attempts=lambda: len(system.attempts)):
        times.clear()
        yield uses


def in_threads(system: Any, join: Any, addresses: dict[int, str], tasks: int) -> None:
    times: list[list[float]] = []
    finished: SimpleQueue[None] = SimpleQueue()
    inboxes: dict[int, SimpleQueue[range]] = {task: SimpleQueue() for task in addresses}

    def work(task: int) -> None:
        barrier = join(addresses[task], task, tasks)
        while True:
            finished.put(None)
            uses, own = inboxes[task].get(), [time.monotonic()]
            for use in uses:
                barrier(use)
                own.append(time.monotonic())
            times.append(own)

    def await_all() -> None:
        for _ in addresses:
            finished.get()

    for task in addresses:
        threading.Thread(target=work, args=(task,), daemon=True).start()
    await_all()
    for uses in uses_ordered(system, times):
        for inbox in inboxes.values():
            inbox.put(uses)
        await_all()


async def in_coroutines(system: Any, join: Any, addresses: dict[int, str], tasks: int) -> None:
    times: list[list[float]] = []

    async def work(barrier: Any, uses: range) -> None:
        own = [time.monotonic()]
        for use in uses:
            await barrier(use)
            own.append(time.monotonic())
        times.append(own)

    async def or_die(*work: Any) -> list[Any]:
        try:
            return await asyncio.gather(*work)
        except Exception as error:
            die(error)

    barriers = await or_die(*(join(addresses[id_], id_, tasks) for id_ in addresses))
    for uses in uses_ordered(system, times):
        await or_die(*(work(barrier, uses) for barrier in barriers))


def make_room_for_threads() -> None:
    """Removes two costs of crowding, which tasks with a process each would not have."""
    # Every thread that waits for the GIL wakes once in this interval, by default 5 ms.
    sys.setswitchinterval(1)
    # Since Linux 6.17 a process's waiting threads share a hash table that is sized by the number
    # of cores. Older kernels refuse this call, and do not need it.
    futex_hash, set_slots = 78, 1
    ctypes.CDLL(None).prctl(futex_hash, *map(ctypes.c_ulong, (set_slots, 1 << 14, 0, 0)))


def main(name: str, workload: str, addresses: list[str], first: int, stop: int, tasks: int) -> None:
    threading.excepthook = lambda failure: die(failure.exc_value)
    make_room_for_threads()
    system = import_module(f"benchmarks.systems.{SYSTEMS[name].module}")
    own = {task: addresses[task * len(addresses) // tasks] for task in range(first, stop)}
    await_start()
    join = "join_rounds" if workload == Workload.END else "join"
    if SYSTEMS[name].is_async:
        system.run(in_coroutines(system, getattr(system, f"{join}_async"), own, tasks))
    else:
        in_threads(system, getattr(system, join), own, tasks)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], sys.argv[3].split(","), *map(int, sys.argv[4:]))
