"""The Ray actor that holds one run of one worker, and with it that worker's resources.

The worker is its child process, as it would be a local launcher's, and dies when the actor does.
"""

import asyncio
import os
import queue
import signal
from collections.abc import Mapping, Sequence
from contextlib import suppress

from coordsvc.launch.process import StartError, WorkerProcess

_BACKLOG = 64  # Pieces of output. Beyond it the worker's writes block, as they would on a pipe.


class CoordsvcWorker:
    """Ray's dashboard shows this name."""

    _process: WorkerProcess

    async def node(self) -> str:
        import ray

        return str(ray.util.get_node_ip_address())

    async def start(
        self, command: Sequence[str], environment: Mapping[str, str], label: str, directory: str
    ) -> int | StartError:
        """Not the constructor, whose arguments Ray stores: the environment has the token."""
        self._loop = asyncio.get_running_loop()
        self._output: queue.Queue[tuple[int, bytes]] = queue.Queue(_BACKLOG)
        self._has_output = asyncio.Event()
        self._ended = False
        with suppress(OSError):
            os.chdir(directory)
        # Ray's threads block signals, and a child would inherit that.
        blocked = signal.pthread_sigmask(signal.SIG_SETMASK, ())
        try:
            self._process = WorkerProcess(command, {**os.environ, **environment}, label, self._keep)
        except StartError as error:
            return error
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        return self._process.pid

    async def wait(self) -> int:
        return await self._process.wait()

    async def read(self) -> list[tuple[int, bytes]] | None:
        """The next output, with its file descriptors. None at its end."""
        while self._output.empty():
            if self._ended:
                return None
            await self._has_output.wait()
            self._has_output.clear()
        return [self._output.get_nowait() for _ in range(self._output.qsize())]

    async def send_signal(self, number: int) -> None:
        self._process.signal(number)

    async def ask_to_stop(self, number: int) -> None:
        self._process.ask_to_stop(number)

    async def clean_up(self) -> None:
        await self._process.clean_up()
        self._ended = True
        self._has_output.set()

    def _keep(self, target: int, lines: bytes) -> None:
        self._output.put((target, lines))
        self._loop.call_soon_threadsafe(self._has_output.set)
