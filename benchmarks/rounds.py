"""Times barrier rounds, in the same way for every system."""

import json
import math
import time
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from benchmarks.passages import Passage, round_times
from benchmarks.processes import Child, Processes, require
from benchmarks.results import Repeat, Row, Unit
from benchmarks.sockets import connections_to
from benchmarks.systems import DRIVER, System, Workload
from benchmarks.turns import Turn

_MOST_WITH_A_PROCESS_EACH = 4
_FEWEST_SAMPLES = 3
_SLOW_ROUND = 3.0
_PATIENCE = 60
_OF_THE_DRIVER = (
    "The driver stands in for relays and their tasks, against the real server. Each of its streams "
    "has a connection, and sends its tasks' arrivals in one message: a relay's best case."
)


@dataclass(frozen=True)
class Arrangement:
    system: System
    tasks: int
    store: str = "memory"
    tasks_a_stream: int = 1
    """Above one, real clients go through relays."""
    most_processes: int = 2
    workload: Workload = Workload.BARRIER

    @property
    def streams(self) -> int:
        return math.ceil(self.tasks / self.tasks_a_stream)

    @property
    def relays(self) -> int:
        return self.streams if self.tasks_a_stream > 1 and self.system is not DRIVER else 0

    @property
    def processes(self) -> int:
        if self.tasks <= _MOST_WITH_A_PROCESS_EACH:
            return self.tasks
        return min(self.tasks, self.most_processes)

    @property
    def layout(self) -> str:
        if self.system is DRIVER:
            return f"1 process, {self.tasks_a_stream} a stream"
        kind = "coroutines" if self.system.is_async else "threads"
        shared = f"{self.processes} processes of {kind}"
        processes = "a process each" if self.processes == self.tasks else shared
        return f"{processes}, {self.tasks_a_stream} a relay" if self.relays else processes

    def row(self, what: str, unit: Unit = "seconds") -> Row:
        notes = [_OF_THE_DRIVER] if self.system is DRIVER else []
        return Row(what, self.system.label, self.tasks, self.layout, unit, notes=notes)


class Job:
    """A coordinator and its tasks, ready to connect. `programs.orders` is the other side."""

    def __init__(self, processes: Processes, plan: Arrangement) -> None:
        self._plan = plan
        if plan.system.is_ours:
            self._coordinator = processes.serve(store=plan.store)
        else:
            self._coordinator = processes.program("peer", plan.system.module, "serve", [plan.tasks])
        self._address = self._coordinator.address()
        self._idle_memory = self._coordinator.resident_bytes()
        self._relays = [processes.relay(self._address) for _ in range(plan.relays)]
        self._hosts = self._start_hosts(processes)
        for host in self._hosts:
            host.expect("ready")

    def join(self) -> None:
        self._ask("", "joined")

    def run(self, uses: int, workload: Workload | None = None) -> Repeat:
        """Only the driver can change its workload."""
        workload = workload or self._plan.workload
        groups = ([self._coordinator], self._hosts, self._relays)
        before = [_cpu_seconds(group) for group in groups]
        self._ask(f"{uses} {workload}", "passed")
        arrivals = uses * self._plan.tasks * (1 if workload is Workload.BARRIER else 2)
        coordinator, clients, relays = (
            (_cpu_seconds(group) - earlier) / arrivals
            for group, earlier in zip(groups, before, strict=True)
        )
        memory = self._coordinator.resident_bytes()
        seen = [[Passage(*each) for each in own] for own in self._facts("passages")]
        times = round_times(seen, self._plan.tasks)
        growth = memory - self._idle_memory
        return Repeat(times, coordinator, clients, relays or None, memory, growth)

    def require_connections(self) -> None:
        found, wanted = len(connections_to(self._address)), self._plan.streams
        require(found >= wanted, f"the coordinator had {found} connections, and not {wanted}")

    def attempts(self) -> int:
        """How often coordsvc's tasks have tried to connect."""
        return sum(self._facts("attempts"))

    def traffic(self) -> int:
        """The driver's bytes so far, in both directions."""
        return sum(self._facts("traffic"))

    def _start_hosts(self, processes: Processes) -> list[Child]:
        plan = self._plan
        if plan.system is DRIVER:
            return [processes.program("driver", self._address, plan.tasks, plan.tasks_a_stream)]
        addresses = ",".join(each.address() for each in self._relays) or self._address
        cuts = [plan.tasks * each // plan.processes for each in range(plan.processes + 1)]
        common = ("tasks", plan.system.name, plan.workload, addresses)
        return [
            processes.program(*common, first, stop, plan.tasks) for first, stop in pairwise(cuts)
        ]

    def _facts(self, name: str) -> list[Any]:
        return [json.loads(each) for each in self._ask(name, name)]

    def _ask(self, order: str, answer: str) -> list[str]:
        for host in self._hosts:
            host.tell(order)
        return [host.expect(answer) for host in self._hosts]


def turn_of(plan: Arrangement, what: str, seconds: float) -> Turn:
    return Turn([plan.row(what)], lambda: [time_rounds(plan, seconds)])


def time_rounds(plan: Arrangement, seconds: float) -> Repeat:
    with Processes(_PATIENCE + 2 * seconds) as processes:
        job = Job(processes, plan)
        job.join()
        pace = _warm_up(job, seconds / 4)
        samples = max(round(seconds / pace), _FEWEST_SAMPLES if pace < _SLOW_ROUND else 1)
        repeat = job.run(samples + 2)
        job.require_connections()
        return repeat


def _warm_up(job: Job, seconds: float) -> float:
    """Returns about how long a round takes."""
    uses, end = 1, time.monotonic() + seconds
    while True:
        began = time.monotonic()
        job.run(uses)
        if (now := time.monotonic()) > end:
            return (now - began) / uses
        uses *= 2


def _cpu_seconds(children: list[Child]) -> float:
    return sum(each.cpu_seconds() for each in children)
