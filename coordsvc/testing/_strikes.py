"""A test's faults, each noted in the history. They run on the testbed's loop."""

import asyncio

from coordsvc.chaos.inject.worker import Worker
from coordsvc.chaos.record.history import Fault
from coordsvc.chaos.rig import Rig


class Strikes:
    def __init__(self, rig: Rig) -> None:
        self._rig = rig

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
        if not all(await asyncio.gather(*(worker.pause() for worker in workers))):
            raise AssertionError("a worker exited before it could be paused")

    async def resume(self, workers: list[Worker]) -> None:
        for worker in workers:
            worker.resume()
        self._end(workers, "pause")

    async def cut(self, workers: list[Worker], silent: bool) -> None:
        self._note("blackhole" if silent else "cut", workers, "")
        for proxy in (self._rig.proxies[worker.task] for worker in workers):
            (proxy.black_hole if silent else proxy.cut)()

    async def heal(self, workers: list[Worker]) -> None:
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
