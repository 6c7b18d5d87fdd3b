"""Virtual time, and processes that run coroutines on it."""

import heapq
from asyncio import CancelledError
from collections import deque


class Clock:
    def __init__(self):
        self.now = 0.0
        self._queue = []
        self._scheduled = 0

    def __call__(self):
        return self.now

    def at(self, time, action):
        self._scheduled += 1
        heapq.heappush(self._queue, (max(time, self.now), self._scheduled, action))

    def after(self, delay, action):
        self.at(self.now + delay, action)

    def run_until(self, time, stop=lambda: False):
        while self._queue and self._queue[0][0] <= time:
            self.now, _, action = heapq.heappop(self._queue)
            action()
            if stop():
                return
        self.now = time


class Process:
    """Everything that it does goes through `after`, so that it can be paused and killed."""

    def __init__(self, clock):
        self.clock = clock
        self.alive = True
        self.paused = False
        self._deferred = deque()
        self._tasks = set()

    def after(self, delay, action):
        self.clock.after(delay, lambda: self.run(action))

    def run(self, action):
        if self.paused:
            self._deferred.append(action)
        elif self.alive:
            action()

    def spawn(self, coroutine):
        task = Task(self, coroutine)
        self._tasks.add(task)
        self.after(0, task.step)
        return task

    def forget(self, task):
        self._tasks.discard(task)

    async def sleep(self, seconds):
        await Waiter(self).wait(seconds)

    def resume(self):
        self.paused = False
        while self._deferred and self.alive:
            self._deferred.popleft()()

    def kill(self):
        self.alive = self.paused = False
        self._deferred.clear()

    def discard(self):
        """Unwinds what a kill left suspended. Call it only when nobody is looking any more."""
        self.kill()
        for task in self._tasks:
            task.unwind()


class Waiter:
    """The client's `Waiter`, on virtual time."""

    def __init__(self, process):
        self._process = process
        self._answers = []
        self.task = None

    def deliver(self, answer):
        self._answers.append(answer)
        self._process.after(0, self._wake)

    async def wait(self, timeout=None):
        if not self._answers:
            if timeout is not None:
                self._process.after(timeout, self._wake)
            await self
        return self._answers[0] if self._answers else None

    def __await__(self):
        yield self

    def _wake(self):
        if self.task is not None:
            self.task.step()


class Task:
    def __init__(self, process, coroutine):
        self._process = process
        self._coroutine = coroutine
        self._waiter = None
        self.pending = True
        self.error = None
        self._value = None

    @property
    def result(self):
        assert not self.pending, "the call is still waiting"
        if self.error is not None:
            raise self.error
        return self._value

    def step(self, throw=None):
        if not self.pending:
            return
        if self._waiter is not None:
            self._waiter.task = None
        try:
            self._waiter = self._coroutine.throw(throw) if throw else self._coroutine.send(None)
            self._waiter.task = self
            return
        except StopIteration as finished:
            self._value = finished.value
        except BaseException as error:
            self.error = error
        self.pending = False
        self._process.forget(self)

    def cancel(self):
        self._process.after(0, lambda: self.step(CancelledError()))

    def unwind(self):
        # Leaving a client's block awaits, so one close() is not always enough.
        for _ in range(10):
            try:
                return self._coroutine.close()
            except RuntimeError:
                continue
        raise AssertionError("a coroutine does not stop")
