"""A coordinator and one job's workers, each behind a proxy of its own, and their history."""

import asyncio
import secrets
import shutil
from collections.abc import Callable, Mapping
from dataclasses import replace

from coordsvc.chaos.clock import Clock
from coordsvc.chaos.history import Event, History
from coordsvc.chaos.listener import Connection, Listener, Stop, private_directory
from coordsvc.chaos.proxy import Proxy
from coordsvc.chaos.server_process import ServerProcess
from coordsvc.chaos.worker import Worker
from coordsvc.launch import Plan
from coordsvc.launch.output import Write
from coordsvc.launch.process import describe_exit
from coordsvc.text import printable
from coordsvc_proto import admin
from coordsvc_proto.status import JobStatus

_SAMPLE_INTERVAL = 0.5
# The allocator's and gRPC's pools, and tables that fill up to a limit, such as that of reports.
_MEMORY_ALLOWANCE = 32 << 20


class Rig:
    def __init__(
        self,
        timeouts: Mapping[str, float],
        write: Write,
        on_stop: Callable[[Stop], None] | None = None,
    ) -> None:
        self.clock = Clock()
        self.history = History(memory_allowance=_MEMORY_ALLOWANCE)
        self.job = "job"
        """A program that names its own job has its way."""
        self.workers: dict[int, Worker] = {}
        """The latest process of each task."""
        self.proxies: dict[int, Proxy] = {}
        self.refusal: str | None = None
        """Why a worker was not let in."""
        self._write = write
        self._running: dict[str, Worker] = {}
        self._any_admitted = False
        self._directory = private_directory()
        self._listener = Listener(self.history, self.clock, self._admit, on_stop)
        self.coordinator = ServerProcess(self._directory, timeouts, self.clock, self._log)

    async def open(self) -> None:
        """`close` must follow, even if this fails."""
        self._sampler = asyncio.create_task(self._sample_memory())
        await self._listener.start(self._directory)
        await self.coordinator.start()

    async def close(self) -> None:
        try:
            # Progress that has been judged stands, though the job may have finished since.
            if self.history.calm_since is None and (status := await self.status()):
                self.history.job_state, self.history.job_reason = status.state, status.reason
        finally:
            self.history.stopped_at = self.clock()
            self._sampler.cancel()
            workers = list(self._running.values())
            for worker in workers:
                worker.kill()
            await self.coordinator.close()
            for worker in workers:
                await worker.exit()
            await self._listener.close()
            for proxy in self.proxies.values():
                proxy.close()
            shutil.rmtree(self._directory, ignore_errors=True)

    @property
    def running(self) -> list[Worker]:
        return list(self._running.values())

    async def start(self, plan: Plan, task: int) -> Worker:
        self.history.num_tasks = plan.num_tasks
        if (proxy := self.proxies.get(task)) is None:
            await (proxy := Proxy(self.coordinator.address)).start()
            self.proxies[task] = proxy
        launch_id = secrets.token_hex(8)
        environment = replace(plan, job=self.job).worker_environment(
            str(proxy.address), task, launch_id
        )
        environment |= self._listener.environment
        worker = Worker(task, launch_id, plan.command, environment, self._write, self._on_exit)
        self.workers[task] = self._running[launch_id] = worker
        return worker

    async def status(self) -> JobStatus | None:
        return await self.coordinator.status(self.job)

    async def report_exit(self, worker: Worker) -> None:
        """As `coordsvc run` does, so that the others need not wait out the grace period."""
        cause = describe_exit(await worker.exit())
        report = admin.ReportExitRequest(self.job, worker.task, worker.launch_id, cause)
        await self.coordinator.ask(report, admin.ExitOutcome)

    def _admit(self, connection: Connection) -> str | None:
        if (refusal := self._objection(connection)) is None:
            self.job, self._any_admitted = connection.job, True
            self._running[connection.launch_id].connection = connection
        elif connection.launch_id in self._running:
            self.refusal = refusal
        return refusal

    def _objection(self, connection: Connection) -> str | None:
        if (worker := self._running.get(connection.launch_id)) is None:
            return "this process is not one of the chaos test's workers; unset COORDSVC_PROBE"
        if connection.address != str(self.proxies[worker.task].address):
            return (
                f"the program connects to {connection.address}, which is not the chaos test's "
                "coordinator; leave out connect's address, so that COORDSVC_ADDRESS counts"
            )
        if connection.task != worker.task:
            return (
                f"worker {worker.task} connects as task {connection.task}; leave out connect's "
                "task_id, so that COORDSVC_TASK_ID counts"
            )
        if self._any_admitted and connection.job != self.job:
            return (
                f"the program joins job {connection.job!r} as well as {self.job!r}, and a chaos "
                "test follows one job; test each by itself"
            )
        return None

    def _on_exit(self, worker: Worker) -> None:
        del self._running[worker.launch_id]
        if self.history.stopped_at is None:
            assert worker.returncode is not None
            crashed = worker.returncode != 0 and not worker.may_fail
            news = f"task {worker.task} {describe_exit(worker.returncode)}"
            if crashed and (last_words := worker.output.strip().rpartition("\n")[2]):
                news += f": {last_words[:300]}"
            event = Event(self.clock(), "crashed" if crashed else "exited", news, worker.task)
            self.history.events.append(event)

    def _log(self, event: Event) -> None:
        self.history.events.append(event)
        self._write(2, f"[coordinator] {printable(event.message)}\n".encode())

    async def _sample_memory(self) -> None:
        """Keeps the samples of the coordinator that has lived longest."""
        process, samples = None, list[int]()
        while True:
            await asyncio.sleep(_SAMPLE_INTERVAL)
            if self.coordinator.process is not process:
                process, samples = self.coordinator.process, []
            if self._any_admitted and (size := self.coordinator.resident_bytes()):
                samples.append(size)
                if len(samples) > len(self.history.memory):
                    self.history.memory = samples
