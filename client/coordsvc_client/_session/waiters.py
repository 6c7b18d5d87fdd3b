"""The one difference between the async client and the blocking one: how a caller waits."""

import asyncio
import threading
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Protocol

from coordsvc_client._host.blocking import EventLoopThread
from coordsvc_proto.messages import Answer


class Waiter(Protocol):
    def deliver(self, answer: Answer) -> None:
        """From any thread."""

    async def wait(self, timeout: float | None = None) -> Answer | None:
        """The answer, or None after `timeout`."""


class AsyncWaiter:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._future: asyncio.Future[Answer | None] = self._loop.create_future()

    def deliver(self, answer: Answer) -> None:
        with suppress(RuntimeError):  # The loop has closed, and the caller with it.
            self._loop.call_soon_threadsafe(self._resolve, answer)

    async def wait(self, timeout: float | None = None) -> Answer | None:
        if timeout is None:
            return await self._future
        timer = self._loop.call_later(timeout, self._resolve, None)
        try:
            return await self._future
        finally:
            timer.cancel()

    def _resolve(self, answer: Answer | None) -> None:
        if not self._future.done():
            self._future.set_result(answer)


class BlockingWaiter:
    """Blocks instead of suspending, so that `run_blocking` needs no event loop."""

    def __init__(self) -> None:
        self._answers: SimpleQueue[Answer] = SimpleQueue()

    def deliver(self, answer: Answer) -> None:
        self._answers.put(answer)

    async def wait(self, timeout: float | None = None) -> Answer | None:
        # The kernel may hand a signal to one of gRPC's threads, and then nothing wakes this one to
        # run the handler. So the main thread looks up from an endless wait now and then.
        poll = 0.1 if threading.current_thread() is threading.main_thread() else None
        while True:
            try:
                return self._answers.get(timeout=poll if timeout is None else timeout)
            except Empty:
                if timeout is not None:
                    return None


def blocking_clients_waiter() -> Waiter:
    ours = isinstance(threading.current_thread(), EventLoopThread)
    return AsyncWaiter() if ours else BlockingWaiter()
