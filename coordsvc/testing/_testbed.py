"""A test's rig, on an event loop of its own, so that a test that blocks stalls no connection."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from typing import Any, TypeVar

from coordsvc.chaos.rig import Rig
from coordsvc.testing._output import Output
from coordsvc.testing._points import Gates
from coordsvc_proto.net.channel import start_grpc

_T = TypeVar("_T")


class Testbed:
    def __init__(self, timeouts: Mapping[str, float], patience: float) -> None:
        start_grpc()
        self.patience = patience
        self.gates = Gates()
        self.rig = Rig(timeouts, Output().write, self.gates.on_stop)
        self._closed = False
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="coordsvc", daemon=True)
        self._thread.start()

    def open(self) -> None:
        self.run_blocking(self.rig.open())

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        try:
            self.run_blocking(self._close())
        finally:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def run(self, work: Coroutine[Any, Any, _T]) -> Awaitable[_T]:
        return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._loop))

    def run_blocking(self, work: Coroutine[Any, Any, _T]) -> _T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def call(self, action: Callable[[], object]) -> None:
        """Such calls run in order."""
        if not self._closed:
            self._loop.call_soon_threadsafe(action)

    def call_when_the_test_waits(self, action: Callable[[], object]) -> None:
        """So that the test's next `when` is armed before any worker moves."""
        asyncio.get_running_loop().call_soon(self.call, action)

    async def _close(self) -> None:
        await self.rig.close()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        await self._loop.shutdown_default_executor()
