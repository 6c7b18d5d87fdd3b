"""The far end of the workers' probes: it fills a history with their calls."""

import asyncio
import json
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from coordsvc.background import Background
from coordsvc.chaos.clock import Clock
from coordsvc.chaos.record.history import History, Operation
from coordsvc.chaos.record.recorder import Recorder
from coordsvc_proto import messages as m
from coordsvc_proto import wire
from coordsvc_proto.net.address import Address
from coordsvc_proto.probe import DIGEST, GO, HEADER, VERSION, Frame, Go

_LONGEST_DIRECTORY = 64  # A Unix socket's whole path must fit in about 100 bytes.
_KEY_OVERHEAD = 1024
_COPIES_OF_A_VALUE = 3  # In the core, on its way to the store, and in the store's cache.


@dataclass
class Connection:
    """One `connect` of a worker."""

    job: str
    task: int
    launch_id: str
    address: str
    signal: int | None
    """The one that it takes as a preemption notice."""
    group_size: int = 1
    incarnation: int = 0
    closed: bool = False
    done: bool = False
    open_calls: dict[int, tuple[Operation, m.Request]] = field(default_factory=dict)

    @property
    def in_job(self) -> bool:
        return bool(self.incarnation) and not self.closed


@dataclass(eq=False)
class Stop:
    """A worker that stands still at a barrier, until `go` is called."""

    operation: Operation
    answered: bool
    ends_round: bool
    """It is about to send this barrier and its next begin_loop as one request."""
    go: Callable[[Go], None]


class Listener:
    def __init__(
        self,
        history: History,
        clock: Clock,
        admit: Callable[[Connection], str | None],
        on_stop: Callable[[Stop], None] | None = None,
        route: Callable[[int, int, Address], Awaitable[Address]] | None = None,
    ) -> None:
        """`admit` may give a reason to refuse. Without `on_stop`, workers never wait for us.

        `route` takes a task, its peer and that one's data port. Without it, they connect directly.
        """
        self._history = history
        self._clock = clock
        self._admit = admit
        self._on_stop = on_stop
        self._route = route
        self._frame_time = 0.0
        self._readers: set[asyncio.Task[None]] = set()
        self._background = Background()

    async def start(self, directory: Path) -> None:
        self.environment = {"COORDSVC_PROBE": (path := str(directory / "probe"))}
        """What makes a worker report here."""
        self._server = await asyncio.start_unix_server(self._accept, path, backlog=4096)

    async def close(self) -> None:
        """After the workers' deaths, so that their last words are read.

        Raises whatever has kept a worker's calls out of the history.
        """
        self._server.close()
        if self._readers:
            # A worker's child that has moved to a process group of its own may live on.
            await asyncio.wait(self._readers, timeout=5)
        await self._background.stop()

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._readers.add(task := self._background.start(self._serve(reader, writer)))
        task.add_done_callback(self._readers.discard)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(asyncio.IncompleteReadError, ConnectionError):
            greeting = json.loads(await reader.readuntil())
            if self._route is not None and "route" in greeting:
                task, peer, host, port = greeting["route"]
                _send_line(writer, await self._route(task, peer, Address(host, port)))
            elif connection := self._greet(greeting, writer):
                await self._record(connection, reader, writer)

    def _greet(self, greeting: dict[str, Any], writer: asyncio.StreamWriter) -> Connection | None:
        connection = None
        if greeting.pop("version") <= VERSION:
            refusal = self._admit(connection := Connection(**greeting))
        else:
            refusal = "this worker and its chaos test use different releases of coordsvc; use one"
        gated, routes = self._on_stop is not None, self._route is not None
        _send_line(writer, {"refusal": refusal, "gated": gated, "routes": routes})
        return None if refusal else connection

    async def _record(
        self, connection: Connection, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        recorder = None
        try:
            while True:
                kind, time, number, gated, size = HEADER.unpack(
                    await reader.readexactly(HEADER.size)
                )
                body = await reader.readexactly(size)
                self._frame_time = time - self._clock.origin
                if recorder is None:
                    connection.incarnation = number
                    recorder = self._new_recorder(connection)
                elif kind == Frame.DISCONNECTED:
                    recorder.disconnected()
                elif kind == Frame.AWAITED:
                    recorder.awaited()
                elif kind == Frame.PEER_WAIT_BEGAN:
                    recorder.peer_wait_began(number, body.decode())
                elif kind == Frame.PEER_WAIT_ENDED:
                    recorder.peer_wait_ended(number)
                else:
                    operation, request = self._take_call(connection, recorder, kind, number, body)
                    if gated and self._on_stop is not None:
                        answered = kind != Frame.ASKED
                        ends = isinstance(request, m.Barrier) and request.begin_loop is not None
                        go = partial(_send_go, writer, number)
                        self._on_stop(Stop(operation, answered, ends and not answered, go))
        finally:
            connection.closed = True
            if recorder is not None:
                self._frame_time = self._clock()
                recorder.exited()

    def _new_recorder(self, connection: Connection) -> Recorder:
        # The coordinator has let it in, so its group size is the job's.
        size = self._history.group_size = connection.group_size
        who, sink = (connection.task, connection.incarnation), self._history.operations.append
        return Recorder(*who, lambda: self._frame_time, sink, size)

    def _take_call(
        self, connection: Connection, recorder: Recorder, kind: int, number: int, body: bytes
    ) -> tuple[Operation, m.Request]:
        if kind in (Frame.ASKED, Frame.ASKED_AHEAD):
            begin = recorder.begin if kind == Frame.ASKED else recorder.begin_ahead
            request = wire.parse(m.Call, body).request
            connection.open_calls[number] = (operation := begin(request), request)
            if isinstance(request, m.SetKey | m.IncrementKey):
                value = getattr(request, "value", b"")
                size = DIGEST.unpack(value)[0] if value else 0
                self._history.memory_allowance += _KEY_OVERHEAD + size * _COPIES_OF_A_VALUE
            return operation, request
        operation, request = connection.open_calls.pop(number)
        answer = wire.parse(m.ServerFrame, body).body if kind == Frame.ANSWERED else None
        assert not isinstance(answer, m.Welcome | m.Goodbye)
        recorder.end(operation, request, answer)
        connection.done |= operation.left_as_done
        return operation, request


def private_directory() -> Path:
    """One that can hold the socket."""
    parent = tempfile.gettempdir()
    short = len(parent.encode()) <= _LONGEST_DIRECTORY
    return Path(tempfile.mkdtemp(prefix="coordsvc-", dir=parent if short else "/tmp"))


def _send_line(writer: asyncio.StreamWriter, value: object) -> None:
    writer.write(json.dumps(value).encode() + b"\n")


def _send_go(writer: asyncio.StreamWriter, number: int, go: Go) -> None:
    if not writer.is_closing():
        writer.write(GO.pack(number, go))
