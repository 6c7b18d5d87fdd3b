"""Each system's barrier, behind the same few functions.

serve(tasks) -> address                  starts its coordinator in this process, unless it is ours
join(address, task, tasks) -> Barrier    connects one task; `join_async` gives an `AsyncBarrier`

Those that coordinate a training step have `join_rounds`, whose barrier is that step's whole round.

Those that can lose a member also have:

serve_survivors(tasks, heartbeat) -> address
join_survivor(address, task, tasks, heartbeat) -> Census

A barrier is called with the number of its use. A census is a barrier that says how many passed it.
`heartbeat` is the seconds of silence after which a task is dead; None is the system's default.
Only the processes that run a system import its module.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from enum import StrEnum

Barrier = Callable[[int], object]
AsyncBarrier = Callable[[int], Awaitable[object]]
Census = Callable[[], int]

PATIENCE = 600
"""Seconds, for each timeout that must not fire."""

alive: list[object] = []
"""Servers and connections that would end if they were collected."""


class Workload(StrEnum):
    """What one use is. Only the driver knows `LOOP` and `CHURN`."""

    BARRIER = "barrier"
    LOOP = "loop"
    """An end_loop and a begin_loop."""
    CHURN = "churn"
    """The same, while one task restarts."""
    END = "end"
    """A whole round, in the system's quickest way: for coordsvc, `rnd.end()`."""


@dataclass(frozen=True)
class System:
    name: str
    label: str
    module: str
    is_async: bool = False

    @property
    def is_ours(self) -> bool:
        return self.module == "ours"


ASYNC = System("coordsvc-async", "coordsvc, async", "ours", is_async=True)
BLOCKING = System("coordsvc-blocking", "coordsvc, blocking", "ours")
DRIVER = System("coordsvc-driver", "coordsvc, driver", "ours")
JAX = System("jax", "JAX's service", "jax_service")
LIGHTHOUSE = System("lighthouse", "torchft's Lighthouse", "lighthouse")
TORCHFT = System("torchft", "torchft, quorum and commit", "lighthouse")
TCP_STORE = System("tcpstore", "PyTorch's TCPStore", "tcp_store")
FLOOR_ASYNC = System("floor-async", "empty grpc.aio, aio clients", "floor", is_async=True)
FLOOR_BLOCKING = System("floor-blocking", "empty grpc.aio, blocking clients", "floor")

WITH_CLIENTS = (ASYNC, BLOCKING, JAX, LIGHTHOUSE, TCP_STORE, FLOOR_ASYNC, FLOOR_BLOCKING)
SYSTEMS = {each.name: each for each in (*WITH_CLIENTS, TORCHFT, DRIVER)}
