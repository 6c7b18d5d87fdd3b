"""Times barrier rounds of real clients, in the same way for every system."""

import json
import time
from dataclasses import dataclass
from itertools import pairwise

from benchmarks.passages import Passage, round_times
from benchmarks.processes import Child, Processes, require
from benchmarks.results import Repeat, Row
from benchmarks.sockets import connections_to
from benchmarks.systems import System

_MOST_WITH_A_PROCESS_EACH = 4
_FEWEST_SAMPLES = 3
_SLOW_ROUND = 2.0
_PATIENCE_A_REPEAT = 60


@dataclass(frozen=True)
class Arrangement:
    system: System
    tasks: int
    store: str = "memory"
    relays: int = 0
    most_processes: int = 2

    @property
    def processes(self) -> int:
        return self.tasks if self.tasks <= _MOST_WITH_A_PROCESS_EACH else self.most_processes

    @property
    def layout(self) -> str:
        kind = "coroutines" if self.system.is_async else "threads"
        shared = f"{self.processes} processes of {kind}"
        processes = "a process each" if self.processes == self.tasks else shared
        return f"{processes}, {self.relays} relays" if self.relays else processes

    def row(self, what: str) -> Row:
        return Row(what, self.system.label, self.tasks, self.layout)


class Job:
    """A coordinator and its tasks, ready to connect."""

    def __init__(self, processes: Processes, plan: Arrangement) -> None:
        self._plan = plan
        if plan.system.module == "ours":
            self.coordinator = processes.serve(store=plan.store)
        else:
            self.coordinator = processes.program("peer", plan.system.module, "serve", [plan.tasks])
        self.address = self.coordinator.address()
        self._idle_memory = self.coordinator.resident_bytes()
        self._relays = [processes.relay(self.address) for _ in range(plan.relays)]
        addresses = ",".join(each.address() for each in self._relays) or self.address
        cuts = [plan.tasks * each // plan.processes for each in range(plan.processes + 1)]
        self._hosts = [
            processes.program("tasks", plan.system.name, addresses, first, stop, plan.tasks)
            for first, stop in pairwise(cuts)
        ]
        for host in self._hosts:
            host.expect("ready")

    def join(self) -> None:
        self._ask("", "joined")

    def pass_barriers(self, uses: int) -> Repeat:
        groups = ([self.coordinator], self._hosts, self._relays)
        before = [_cpu_seconds(group) for group in groups]
        self._ask(uses, "passed")
        coordinator, clients, relays = (
            (_cpu_seconds(group) - earlier) / (uses * self._plan.tasks)
            for group, earlier in zip(groups, before, strict=True)
        )
        memory = self.coordinator.resident_bytes()
        seen = [[Passage(*x) for x in json.loads(each)] for each in self._ask("", "passages")]
        times = round_times(seen, self._plan.tasks)
        return Repeat(
            times, coordinator, clients, relays or None, memory, memory - self._idle_memory
        )

    def _ask(self, order: object, answer: str) -> list[str]:
        for host in self._hosts:
            host.tell(order)
        return [host.expect(answer) for host in self._hosts]


def time_rounds(plan: Arrangement, seconds: float) -> Repeat:
    with Processes(_PATIENCE_A_REPEAT) as processes:
        job = Job(processes, plan)
        job.join()
        pace = _warm_up(job, seconds / 4)
        samples = max(round(seconds / pace), _FEWEST_SAMPLES if pace < _SLOW_ROUND else 1)
        repeat = job.pass_barriers(samples + 2)
        found, wanted = len(connections_to(job.address)), plan.relays or plan.tasks
        require(found >= wanted, f"the coordinator had {found} connections, and not {wanted}")
        return repeat


def _warm_up(job: Job, seconds: float) -> float:
    """Returns about how long a round takes."""
    uses, end = 1, time.monotonic() + seconds
    while True:
        began = time.monotonic()
        job.pass_barriers(uses)
        if (now := time.monotonic()) > end:
            return (now - began) / uses
        uses *= 2


def _cpu_seconds(children: list[Child]) -> float:
    return sum(each.cpu_seconds() for each in children)
