"""Work that runs beside its owner, and whose failure is always raised or logged.

asyncio forgets a task's exception when the task is cancelled after it has failed, and a thread's
when its waiter is cancelled. So the linter allows neither to be started anywhere else.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, TypeVar

_log = logging.getLogger("coordsvc")
_T = TypeVar("_T")
_Kinds = tuple[type[BaseException], ...]


class Background:
    """Tasks with one owner. The first failure is raised to that owner, and the rest are logged."""

    def __init__(self, routine: _Kinds = ()) -> None:
        """`routine` failures, which several tasks may well share, are not worth logging."""
        self._routine = routine
        self._tasks: set[asyncio.Task[Any]] = set()
        self._watchers: set[asyncio.Timeout] = set()
        self._failure: BaseException | None = None
        self._stopped = False

    def start(self, work: Coroutine[Any, Any, _T]) -> asyncio.Task[_T]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._on_done)
        return task

    async def run_until(self, work: Awaitable[_T]) -> _T:
        """Awaits `work`. If a task fails first, it cancels `work` and raises that failure."""
        async with self.watched():
            return await work

    @asynccontextmanager
    async def watched(self) -> AsyncIterator[None]:
        """The same, for a block."""
        try:
            async with asyncio.timeout(None if self._failure is None else 0) as watcher:
                self._watchers.add(watcher)
                try:
                    yield
                finally:
                    self._watchers.discard(watcher)
        finally:
            self._raise_failure()

    async def stop(self) -> None:
        """Cancels the tasks, waits for them, and raises the first failure."""
        try:
            for task in self._tasks:
                task.cancel()
            if self._tasks:
                await asyncio.wait(self._tasks)
        finally:
            self._stopped = True
            self._raise_failure()

    def _on_done(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if task.cancelled() or (error := task.exception()) in (None, self._failure):
            return
        if self._failure is None and not self._stopped:
            self._failure = error
            for watcher in self._watchers:
                watcher.reschedule(0)
        else:
            _log_failure(self._routine, task)

    def _raise_failure(self) -> None:
        if self._failure is not None:
            raise self._failure


@asynccontextmanager
async def alongside(
    *work: Coroutine[Any, Any, object], routine: _Kinds = ()
) -> AsyncIterator[Background]:
    """Runs them for the length of the block, which ends with the first failure among them."""
    background = Background(routine)
    for each in work:
        background.start(each)
    try:
        async with background.watched():
            yield background
    finally:
        await background.stop()


def start_logged(work: Coroutine[Any, Any, _T]) -> asyncio.Task[_T]:
    """For a task that nobody is sure to await. Keep a reference to it."""
    task = asyncio.create_task(work)
    task.add_done_callback(partial(_log_failure, ()))
    return task


async def result_of(work: Future[_T], routine: _Kinds = ()) -> _T:
    """If the caller is cancelled and `work` then fails, that is logged, unless it is `routine`."""
    try:
        return await asyncio.wrap_future(work)
    except asyncio.CancelledError:
        work.add_done_callback(partial(_log_failure, routine))
        raise


async def in_executor(work: Callable[[], _T], routine: _Kinds = ()) -> _T:
    """`asyncio.to_thread`, with the same care."""
    outcome: Future[_T] = Future()

    def run() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)

    asyncio.get_running_loop().run_in_executor(None, run)
    return await result_of(outcome, routine)


def _log_failure(routine: _Kinds, work: asyncio.Task[Any] | Future[Any]) -> None:
    error = None if work.cancelled() else work.exception()
    if error is not None and not isinstance(error, routine):
        _log.error("work in the background failed with %r", error, exc_info=error)
