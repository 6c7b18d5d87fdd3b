"""A coordinator, any relays, one job's workers behind a proxy each, and their history."""

import asyncio
import secrets
import shutil
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from coordsvc.background import Background
from coordsvc.chaos.clock import Clock
from coordsvc.chaos.inject.data_links import DataLinks
from coordsvc.chaos.inject.proxy import Proxy
from coordsvc.chaos.inject.server_process import ServerProcess
from coordsvc.chaos.inject.worker import Worker
from coordsvc.chaos.mates import followed_a_mate
from coordsvc.chaos.record.history import Event, History
from coordsvc.chaos.record.listener import Connection, Listener, Stop, private_directory
from coordsvc.launch import Plan
from coordsvc.launch.groups import group_of
from coordsvc.launch.output import Write
from coordsvc.launch.process import describe_exit
from coordsvc.text import flag, printable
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
        relays: int = 0,
        proxies_data: bool = False,
    ) -> None:
        """Without `proxies_data`, workers reach each other directly and at full speed."""
        self.clock = Clock()
        self.history = History(memory_allowance=_MEMORY_ALLOWANCE)
        self.job = "job"
        """A program that names its own job has its way."""
        self.workers: dict[int, Worker] = {}
        """The latest process of each task."""
        self.proxies: dict[int, Proxy] = {}
        self.data_links = DataLinks()
        self.proxies_data = proxies_data
        self.refusal: str | None = None
        """Why a worker was not let in."""
        self.background = Background()
        """A failure here voids the history, and `close` raises it."""
        self._write = write
        self._addresses: dict[int, str] = {}
        self._running: dict[str, Worker] = {}
        self._started: dict[str, float] = {}
        self._any_admitted = False
        self._directory = private_directory()
        route = self.data_links.route if proxies_data else None
        self._listener = Listener(self.history, self.clock, self._admit, on_stop, route)
        serve = ["serve", f"--store=sqlite:{self._directory / 'coordsvc.db'}"]
        serve += [f"{flag(name)}={value}" for name, value in timeouts.items()]
        self.coordinator = ServerProcess("the coordinator", serve, self.clock, self._log)
        relay = ["relay", f"--address={self.coordinator.address}"]
        self.relays = [
            ServerProcess(name, relay, self.clock, partial(self._log_of_relay, name))
            for name in (f"relay {number}" for number in range(relays))
        ]

    async def open(self) -> None:
        """`close` must follow, even if this fails."""
        self.background.start(self._sample_memory())
        await self._listener.start(self._directory)
        for server in (self.coordinator, *self.relays):
            await server.start()

    async def close(self) -> None:
        try:
            # Progress that has been judged stands, though the job may have finished since.
            if self.history.calm_since is None and (status := await self.status()):
                self.history.job_state, self.history.job_reason = status.state, status.reason
        finally:
            self.history.stopped_at = self.clock()
            workers = list(self._running.values())
            for worker in workers:
                worker.kill()
            for server in (*self.relays, self.coordinator):
                await server.close()
            for worker in workers:
                await worker.exit()
            try:
                await self._listener.close()
            finally:
                for proxy in self.proxies.values():
                    proxy.close()
                self.data_links.close()
                shutil.rmtree(self._directory, ignore_errors=True)
                await self.background.stop()

    @property
    def running(self) -> list[Worker]:
        return list(self._running.values())

    @property
    def crash(self) -> str | None:
        """How the coordinator or a relay has ended, if one did so of itself."""
        return next(filter(None, (each.crash for each in (self.coordinator, *self.relays))), None)

    def relay_of(self, task: int) -> ServerProcess:
        return self.relays[task % len(self.relays)]

    def mates_of(self, task: int) -> list[Worker]:
        group = group_of(task, self.history.group_size)
        return [self.workers[each] for each in group if each != task and each in self.workers]

    async def start(self, plan: Plan, task: int) -> Worker:
        self.history.num_tasks = plan.num_tasks
        self.history.group_size = max(self.history.group_size, plan.group_size)
        proxy = self.proxies.setdefault(task, Proxy())
        servers = [self.relay_of(task), self.coordinator] if self.relays else [self.coordinator]
        routes = [str(await proxy.route_to(server.address)) for server in servers]
        self._addresses[task] = ",".join(routes)
        launch_id = secrets.token_hex(8)
        environment = replace(plan, job=self.job).worker_environment(
            self._addresses[task], task, launch_id
        )
        environment |= self._listener.environment
        worker = Worker(task, launch_id, plan.command, environment, self._write, self._on_exit)
        self.workers[task] = self._running[launch_id] = worker
        self._started[launch_id] = self.clock()
        return worker

    async def status(self) -> JobStatus | None:
        if status := await self.coordinator.status(self.job):
            # The program may have declared groups itself, and the checkers must know.
            self.history.group_size = max(self.history.group_size, status.group_size)
        return status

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
        if connection.address != self._addresses[worker.task]:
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
        started = self._started.pop(worker.launch_id)
        if self.history.stopped_at is None:
            assert worker.returncode is not None
            worker.followed_a_mate |= followed_a_mate(worker, started, self.history)
            crashed = worker.crashed
            news = f"task {worker.task} {describe_exit(worker.returncode)}"
            news += ", with its group" * worker.followed_a_mate
            if crashed and (last_words := worker.output.strip().rpartition("\n")[2]):
                news += f": {last_words[:300]}"
            event = Event(self.clock(), "crashed" if crashed else "exited", news, worker.task)
            self.history.events.append(event)

    def _log(self, event: Event) -> None:
        self.history.events.append(event)
        self._write(2, f"[coordinator] {printable(event.message)}\n".encode())

    def _log_of_relay(self, name: str, event: Event) -> None:
        self.history.events.append(Event(event.time, "relay", f"{name}: {event.message}"))
        self._write(2, f"[{name}] {printable(event.message)}\n".encode())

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
