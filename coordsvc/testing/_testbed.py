"""A test's rig, on an event loop of its own, so that a test that blocks stalls no connection."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from typing import Any, TypeVar

from coordsvc.chaos.rig import Rig
from coordsvc.testing._output import Output
from coordsvc.testing._points import Gates
from coordsvc.testing._strikes import Strikes
from coordsvc_proto.net.channel import start_grpc

_T = TypeVar("_T")


class Testbed:
    def __init__(self, timeouts: Mapping[str, float], patience: float, data_links: bool) -> None:
        start_grpc()
        self.patience = patience
        self.gates = Gates()
        self.rig = Rig(timeouts, Output().write, self.gates.on_stop, proxies_data=data_links)
        self.strikes = Strikes(self.rig)
        self._closed = False
        self._loop = asyncio.new_event_loop()
        self._failures: list[BaseException] = []
        self._loop.set_exception_handler(self._keep_failure)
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
        if self._failures:
            raise self._failures[0]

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

    def _keep_failure(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """asyncio only logs a callback's exception, and pytest hides a passing test's log."""
        loop.default_exception_handler(context)
        if "exception" in context:
            self._failures.append(context["exception"])

    async def _close(self) -> None:
        try:
            self.strikes.settle()
            await self.rig.close()
        finally:
            if others := asyncio.all_tasks() - {asyncio.current_task()}:
                for task in others:
                    task.cancel()
                await asyncio.wait(others)
            await self._loop.shutdown_default_executor()
