"""The JAX processes of one leader's term: who is behind each call, and what became of them."""

import asyncio
import secrets
from collections.abc import Iterable

from grpc import StatusCode

from coordsvc.core import Link
from coordsvc.server.engine import Engine, NotLeading
from coordsvc.server.streams import Streams
from coordsvc.server.xla.faults import Fault
from coordsvc.server.xla.process import Process, expect
from coordsvc.server.xla.settings import JaxSettings
from coordsvc_proto import admin, xla_pb2
from coordsvc_proto import messages as m
from coordsvc_proto.status import JobStatus

LAUNCH_ID = "jax"
"""JAX's client cannot pass on a launcher's, so all of its processes have this one."""


class Roster:
    def __init__(
        self, settings: JaxSettings, engine: Engine, streams: Streams, patience: float
    ) -> None:
        self.settings = settings
        self.engine = engine
        self.patience = patience
        """How long a process that has registered may take to poll for errors."""
        self.incarnation = secrets.randbits(64)
        self.latest: dict[int, Process] = {}
        """By task id."""
        self.last_start: m.Released | None = None
        self._stream = streams.attach(self)
        self._slots = 0
        self._linked: dict[int, Process] = {}
        self._by_incarnation: dict[int, Process] = {}
        self._version = 1
        self._changed = asyncio.Event()
        self._states: xla_pb2.WatchTasksResponse | None = None
        self._lose_those_of_earlier_terms()

    def find(self, caller: xla_pb2.Incarnations) -> Process:
        if (process := self._by_incarnation.get(caller.task_incarnation)) is None:
            same_term = caller.service_incarnation == self.incarnation
            cause = "another has taken its process_id" if same_term else "the coordinator restarted"
            message = f"this process is no longer known, because {cause}; restart it"
            raise Fault(StatusCode.FAILED_PRECONDITION, message)
        return process

    def admit(self, task_id: int, incarnation: int) -> Process:
        old, settings = self.latest.get(task_id), self.settings
        if old is not None and old.incarnation == incarnation and old.fate is None:
            return old  # It did not get the response.
        hello = m.Hello(
            settings.job,
            task_id,
            secrets.token_bytes(m.NONCE_BYTES),
            num_tasks=settings.processes,
            min_tasks=settings.min_tasks,
            unrecoverable=settings.unrecoverable,
            launch_id=LAUNCH_ID,
        )
        self._slots += 1
        process = Process(self.engine, Link(self._stream, self._slots), task_id, incarnation)
        process.restarted = expect(process.greet(hello), m.Welcome).incarnation > 1
        if old is not None:
            self._by_incarnation.pop(old.incarnation, None)
        self.latest[task_id] = self._by_incarnation[incarnation] = process
        self._linked[process.link.slot] = process
        return process

    def lose(self, process: Process, cause: str) -> None:
        """At once, since a grace period is of no use to a client that cannot come back."""
        if process.fate is None and self.latest[process.task_id] is process:
            self._report_exit([process.task_id], cause)
            message = f"task {process.task_id} was lost: {cause}; restart it"
            self.retire(process, m.Error(m.ErrorCode.UNAVAILABLE, message))

    def retire(self, process: Process, fate: m.Error) -> None:
        if process.fate is None:
            process.end(fate)
            self.note_change()

    def note_change(self) -> None:
        self._version += 1
        self._states = None
        self._changed.set()
        self._changed = asyncio.Event()

    async def states_after(self, version: int) -> xla_pb2.WatchTasksResponse:
        if version == self._version:
            await self._changed.wait()
        if self._states is None:
            tasks = [_describe(id_, self.latest.get(id_)) for id_ in range(self.settings.processes)]
            self._states = xla_pb2.WatchTasksResponse(
                task_state=tasks, version_number=self._version
            )
        return self._states

    def receive(self, slot: int, call_id: int, body: m.ServerBody) -> None:
        if (process := self._linked.get(slot)) is None:
            return
        if isinstance(body, m.Goodbye):
            del self._linked[slot]
            self.retire(process, body.error)
        else:
            process.receive(call_id, body)

    def end(self) -> None:
        while self._linked:
            self.retire(
                self._linked.popitem()[1], m.Error(m.ErrorCode.UNAVAILABLE, str(NotLeading()))
            )

    def _lose_those_of_earlier_terms(self) -> None:
        """Or for --recovery-grace they would pass for survivors, to those that replace them."""
        effects = self.engine.submit(admin.GetJobRequest(self.settings.job))
        if effects is not None and isinstance(job := effects.reply, JobStatus):
            away = [task_id for task_id, task in job.tasks.items() if task.reconnecting]
            self._report_exit(away, "the coordinator restarted, which JAX's client cannot outlive")

    def _report_exit(self, task_ids: Iterable[int], cause: str) -> None:
        for task_id in task_ids:
            self.engine.submit(
                admin.ReportExitRequest(self.settings.job, task_id, LAUNCH_ID, cause)
            )


def _describe(task_id: int, process: Process | None) -> xla_pb2.TaskInfo:
    info = xla_pb2.TaskInfo(task_id=task_id, state=xla_pb2.DISCONNECTED)
    if process is None:
        return info
    info.incarnation = process.incarnation
    if process.fate is None:
        info.state = xla_pb2.CONNECTED if process.registered else xla_pb2.DISCONNECTED
    elif (fault := Fault.of(process.fate)).code is not StatusCode.CANCELLED:
        info.state, info.error_code = xla_pb2.ERROR, fault.code.value[0]
        info.error_message = str(fault)
        info.error_payload.source_task_id = task_id
    return info
