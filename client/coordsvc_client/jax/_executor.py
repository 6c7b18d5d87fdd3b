"""The one difference between `train` and `train_sync`: how they wait.

The training logic is written once, as coroutines. Under `train_sync` they never suspend.
"""

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

_T = TypeVar("_T")


async def resolved(value: _T | Awaitable[_T]) -> _T:
    """The result of a call that may be async or blocking."""
    return await value if inspect.isawaitable(value) else value


def resolved_here(value: _T | Awaitable[_T]) -> _T:
    """The same, in a thread that runs no event loop."""
    return asyncio.run(resolved(value)) if inspect.isawaitable(value) else value


def run_now(coroutine: Coroutine[Any, Any, _T]) -> _T:
    """Runs a coroutine that never suspends."""
    try:
        coroutine.send(None)
    except StopIteration as finished:
        return finished.value  # type: ignore[no-any-return]
    raise AssertionError("train_sync has awaited something that suspends")


def spawn(name: str, work: Callable[[], _T]) -> Future[_T]:
    """Unlike an executor's, this thread does not hold up Ctrl-C or the program's exit."""
    future: Future[_T] = Future()
    threading.Thread(target=_fulfil, args=(future, work), name=name, daemon=True).start()
    return future


def _fulfil(future: Future[_T], work: Callable[[], _T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)


class Runtime:
    """That of `train_sync`."""

    async def offload(self, work: Callable[[], _T]) -> _T:
        """Runs blocking work. Calls run one at a time, in the order in which they were made."""
        return work()

    def defer(self, work: Callable[[], None]) -> None:
        """Runs it after all that has been offloaded, cancelled work included, and does not wait."""
        work()

    def call_hook(self, hook: Callable[..., Any], *arguments: Any) -> Any:
        """Calls a user's function, blocking or async, from a background thread."""
        return resolved_here(hook(*arguments))

    def start_call(self, call: Callable[[], Any]) -> Future[Any]:
        """Makes a call of the client's in the background."""
        return spawn("coordsvc-call", call)

    def for_client(self, function: Callable[[], Coroutine[Any, Any, _T]]) -> Callable[[], Any]:
        """`function` as this kind of client can call it."""
        return lambda: run_now(function())

    def close(self) -> None:
        pass


class AsyncRuntime(Runtime):
    """That of `train`, which leaves the event loop free while it waits."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._jobs: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._on_loop: set[Future[Any]] = set()
        spawn("coordsvc-train", self._work)

    async def offload(self, work: Callable[[], _T]) -> _T:
        future: Future[_T] = Future()
        self._jobs.put((future, work))
        return await asyncio.wrap_future(future)

    def defer(self, work: Callable[[], None]) -> None:
        self._jobs.put((Future(), work))

    def call_hook(self, hook: Callable[..., Any], *arguments: Any) -> Any:
        result = hook(*arguments)
        if not inspect.isawaitable(result):
            return result
        # On the caller's loop, since what an async hook uses, such as an HTTP session, lives there.
        return self.start_call(lambda: result).result()

    def start_call(self, call: Callable[[], Any]) -> Future[Any]:
        async def run() -> Any:
            return await call()

        running = asyncio.run_coroutine_threadsafe(run(), self._loop)
        self._on_loop.add(running)
        running.add_done_callback(self._on_loop.discard)
        return running

    def for_client(self, function: Callable[[], Coroutine[Any, Any, _T]]) -> Callable[[], Any]:
        return function

    def close(self) -> None:
        self._jobs.put(None)
        for running in list(self._on_loop):
            running.cancel()

    def _work(self) -> None:
        while (job := self._jobs.get()) is not None:
            _fulfil(*job)
            del job  # Its arrays must not outlive it while this thread is idle.
