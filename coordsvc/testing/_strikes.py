"""A test's faults, each noted in the history. They run on the testbed's loop."""

import asyncio

from coordsvc.chaos.inject.data_links import Breakage
from coordsvc.chaos.inject.worker import Worker
from coordsvc.chaos.record.history import Fault
from coordsvc.chaos.rig import Rig


class Strikes:
    def __init__(self, rig: Rig) -> None:
        self._rig = rig
        self._severed: dict[Breakage, Fault] = {}

    async def kill(self, workers: list[Worker], report: bool) -> None:
        self._note("kill", workers, "SIGKILL")
        for worker in workers:
            worker.kill()
        for worker in workers:
            await (self._rig.report_exit(worker) if report else worker.exit())
        self._end(workers, "kill", "pause")

    async def preempt(self, workers: list[Worker], deadline: float | None) -> None:
        self._note("preempt", workers, workers[0].notice_signal.name)
        for worker in workers:
            worker.preempt()
            if deadline is not None:
                asyncio.get_running_loop().call_later(deadline, worker.kill)
        self._end(workers, "preempt", "pause")

    async def pause(self, workers: list[Worker]) -> None:
        self._note("pause", workers, "SIGSTOP")
        async with asyncio.TaskGroup() as group:
            pauses = [group.create_task(worker.pause()) for worker in workers]
        if not all(each.result() for each in pauses):
            raise AssertionError("a worker exited before it could be paused")

    async def resume(self, workers: list[Worker]) -> None:
        for worker in workers:
            worker.resume()
        self._end(workers, "pause")

    async def cut(self, workers: list[Worker], silent: bool) -> None:
        self._note("blackhole" if silent else "cut", workers, "")
        for proxy in (self._rig.proxies[worker.task] for worker in workers):
            (proxy.black_hole if silent else proxy.cut)()

    async def cut_links(self, workers: list[Worker], silent: bool) -> None:
        kind = ("stall" if silent else "cut") + ("-link" if len(workers) > 1 else "-peers")
        fault = Fault(kind, tuple(sorted(worker.task for worker in workers)), self._rig.clock())
        self._rig.history.faults.append(fault)
        self._severed[self._rig.data_links.sever(fault.tasks, silent=silent)] = fault

    def settle(self) -> None:
        """At the test's end, notes which of the links that are still cut have met any traffic."""
        for breakage, fault in self._severed.items():
            fault.fired = self._rig.data_links.was_felt(breakage)

    async def heal(self, workers: list[Worker]) -> None:
        links, tasks = self._rig.data_links, {worker.task for worker in workers}
        for breakage in [each for each in self._severed if each.tasks & tasks]:
            fault = self._severed.pop(breakage)
            fault.fired, fault.end = links.was_felt(breakage), self._rig.clock()
            links.heal(breakage)
        for worker in workers:
            self._rig.proxies[worker.task].heal()
        self._end(workers, "cut", "blackhole")

    def _note(self, kind: str, workers: list[Worker], detail: str) -> None:
        now = self._rig.clock()
        self._rig.history.faults += [
            Fault(kind, (worker.task,), now, fired=True, detail=detail) for worker in workers
        ]

    def _end(self, workers: list[Worker], *kinds: str) -> None:
        tasks = {worker.task for worker in workers}
        for fault in self._rig.history.faults:
            if fault.end is None and fault.kind in kinds and tasks.issuperset(fault.tasks):
                fault.end = self._rig.clock()
