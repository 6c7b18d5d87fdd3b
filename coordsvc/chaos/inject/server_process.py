"""`coordsvc serve` or `relay` in a process of its own, so that it can be killed and measured."""

import asyncio
import json
import os
import signal
import socket
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import TypeVar

from coordsvc.admin_client import UnknownJob, ask
from coordsvc.background import in_executor
from coordsvc.chaos.clock import Clock, until
from coordsvc.chaos.inject.pausing import pause
from coordsvc.chaos.record.history import Event
from coordsvc.launch import StartError
from coordsvc.launch.process import WorkerProcess, describe_exit
from coordsvc.text import printable
from coordsvc_client import CoordinatorUnavailable
from coordsvc_proto import admin
from coordsvc_proto.net.address import Address
from coordsvc_proto.net.credentials import NO_CREDENTIALS
from coordsvc_proto.status import JobStatus

_R = TypeVar("_R")

_LABEL = "server"
_TIME_TO_START = 60.0
_TIME_TO_ANSWER = 10.0


class ServerProcess:
    def __init__(
        self, name: str, words: Sequence[str], clock: Clock, on_event: Callable[[Event], None]
    ) -> None:
        """`words` are the command and its flags."""
        self.name = name
        # Bound but not listening, it keeps outgoing connections off the port during a restart.
        self._reservation = socket.socket()
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reservation.bind(("127.0.0.1", 0))
        self.address = Address(*self._reservation.getsockname())
        if sys.platform != "linux":  # Elsewhere it would keep the server off, too.
            self._reservation.close()
        self.process: WorkerProcess | None = None
        """None while it is down on purpose."""
        self._words = [*words, f"--listen={self.address}", "--log-format=json"]
        self._clock = clock
        self._on_event = on_event
        self._listening = False
        self._last_words = ""

    @property
    def crash(self) -> str | None:
        """How it has ended, if it was not killed on purpose."""
        if self.process is None or self.process.returncode is None:
            return None
        return f"{self.name} {describe_exit(self.process.returncode)}: {self._last_words}"

    async def start(self) -> None:
        """On the port and the store that it had before."""
        command = [sys.executable, "-m", "coordsvc", *self._words]
        loop, self._listening = asyncio.get_running_loop(), False

        def write(_: int, lines: bytes) -> None:
            loop.call_soon_threadsafe(self._take_lines, lines)

        environment = os.environ | NO_CREDENTIALS.environment
        process = WorkerProcess(command, environment, _LABEL, write)
        self.process = process
        if not await until(lambda: self._listening or self.crash, _TIME_TO_START):
            raise StartError(f"{self.name} did not start in {_TIME_TO_START:g} s")
        if self.crash:
            await process.clean_up()
            raise StartError(self.crash)

    async def kill(self) -> bool:
        """Says whether that is what it died of."""
        process, self.process = self.process, None
        if process is None:
            return False
        await process.clean_up()
        return process.returncode == -signal.SIGKILL

    async def pause(self) -> bool:
        """Says whether it was seen to stop."""
        return self.process is not None and await pause(self.process)

    def resume(self) -> None:
        if self.process is not None:
            self.process.signal(signal.SIGCONT)

    async def close(self) -> None:
        await self.kill()
        self._reservation.close()

    def resident_bytes(self) -> int | None:
        """None where there is no /proc."""
        if self.process is not None and self._listening:
            with suppress(OSError):
                pages = Path(f"/proc/{self.process.pid}/statm").read_text().split()[1]
                return int(pages) * os.sysconf("SC_PAGE_SIZE") or None
        return None

    async def ask(self, command: admin.Command, kind: type[_R]) -> _R | None:
        """None while it is down, or does not know the job."""
        if self.process is not None and self._listening:
            with suppress(UnknownJob, CoordinatorUnavailable):
                question = partial(ask, [self.address], command, kind, _TIME_TO_ANSWER)
                return await in_executor(question, routine=(UnknownJob, CoordinatorUnavailable))
        return None

    async def status(self, job: str) -> JobStatus | None:
        return await self.ask(admin.GetJobRequest(job), JobStatus)

    def _take_lines(self, lines: bytes) -> None:
        for line in lines.decode(errors="replace").splitlines():
            event = self._parse(line.removeprefix(f"[{_LABEL}] "))
            self._last_words = printable(event.message)
            self._listening |= event.event == "server" and event.message.startswith("listening on")
            self._on_event(event)

    def _parse(self, line: str) -> Event:
        try:
            entry = json.loads(line)
            time = self._clock.at(datetime.fromisoformat(entry["time"]).timestamp())
            return Event(time, entry["event"], entry["message"], entry.get("task"))
        except (ValueError, TypeError, KeyError):
            return Event(self._clock(), "output", line)  # A traceback, or a refused flag.
