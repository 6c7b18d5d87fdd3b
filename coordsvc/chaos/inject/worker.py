"""One run of a worker's process, and the signals that it can be sent."""

import asyncio
import os
import signal
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from coordsvc.background import start_logged
from coordsvc.chaos.inject.pausing import pause
from coordsvc.chaos.record.listener import Connection
from coordsvc.launch.output import Write
from coordsvc.launch.process import WorkerProcess

_KEPT_WRITES = 10_000


class Worker:
    def __init__(
        self,
        task: int,
        launch_id: str,
        command: Sequence[str],
        environment: Mapping[str, str],
        write: Write,
        on_exit: Callable[["Worker"], None],
    ) -> None:
        self.task = task
        self.launch_id = launch_id
        self.connection: Connection | None = None
        """Its latest."""
        self.may_fail = False
        """It has been sent a signal that is meant to end it, or a test expects its exit."""
        self.followed_a_mate = False
        """Its exit was only the result of what had happened to another task of its group."""
        self.preempted = False
        self.paused = False
        self.returncode: int | None = None
        """Set once its output is complete."""
        self._writes: deque[bytes] = deque(maxlen=_KEPT_WRITES)
        self._prefix = f"[task {task}] "

        def keep(target: int, lines: bytes) -> None:
            self._writes.append(lines)
            write(target, lines)

        self._process = WorkerProcess(command, environment, f"task {task}", keep)
        self.pid = self._process.pid
        self._reaping = start_logged(self._reap(on_exit))

    @property
    def alive(self) -> bool:
        return self._process.returncode is None

    @property
    def in_job(self) -> bool:
        return self.alive and self.connection is not None and self.connection.in_job

    @property
    def done(self) -> bool:
        return self.connection is not None and self.connection.done

    @property
    def crashed(self) -> bool:
        return bool(self.returncode) and not (self.may_fail or self.followed_a_mate)

    @property
    def output(self) -> str:
        """Both streams, as far back as they are kept."""
        lines = b"".join(self._writes.copy()).decode(errors="backslashreplace").split("\n")
        return "\n".join(line.removeprefix(self._prefix) for line in lines)

    @property
    def notice_signal(self) -> signal.Signals:
        return signal.Signals((self.connection and self.connection.signal) or signal.SIGTERM)

    async def exit(self) -> int:
        await asyncio.shield(self._reaping)
        assert self.returncode is not None
        return self.returncode

    def kill(self) -> None:
        self.may_fail |= self.alive
        self._process.signal(signal.SIGKILL)

    def kill_with_group(self) -> None:
        self.followed_a_mate |= self.alive
        self._process.signal(signal.SIGKILL)

    def preempt(self) -> None:
        self.may_fail |= self.alive
        self.preempted, self.paused = True, False
        # Not to its group, where any signal that they do not expect would kill its data loaders.
        if self.alive:
            with suppress(ProcessLookupError):
                os.kill(self.pid, self.notice_signal)
        self._process.signal(signal.SIGCONT)  # A stopped process would leave the signal pending.

    async def pause(self) -> bool:
        """Says whether it was seen to stop."""
        self.paused = True
        return await pause(self._process)

    def resume(self) -> None:
        self.paused = False
        self._process.signal(signal.SIGCONT)

    async def _reap(self, on_exit: Callable[["Worker"], None]) -> None:
        code = await self._process.wait()
        await self._process.clean_up()
        self.returncode = code
        on_exit(self)
