"""Two ways to go on sending while receiving. Without that, a ring jams when its buffers fill."""

import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue

from coordsvc_client.jax._errors import StepAborted, describe
from coordsvc_client.jax._executor import detach
from coordsvc_client.jax._mesh.links import Link, WaitLimit, await_links


class InlineSender:
    """Sends whenever its caller waits. For small sums, which a thread would only delay."""

    def __init__(self, link: Link, limit: WaitLimit) -> None:
        self._link = link
        self._limit = limit
        self._unsent: deque[memoryview] = deque()

    def queue(self, data: memoryview) -> None:
        self._unsent.append(data)

    def fill(self, due: memoryview, incoming: Link) -> None:
        unsent = self._unsent
        while due:
            self._limit.check()
            sent = self._link.send_some(unsent[0]) if unsent else 0
            if sent and (rest := unsent.popleft()[sent:]):
                unsent.appendleft(rest)
            received = incoming.receive_some(due)
            due = due[received:]
            if not sent and not received:
                sending = self._link if unsent else None
                await_links(self._limit, sending=sending, receiving=incoming)

    def flush(self) -> None:
        while self._unsent:
            self._link.send(self._unsent.popleft(), self._limit)

    def close(self) -> None:
        pass


class SenderThread:
    """Serves one `ThreadSender` after another. It starts with the first."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Callable[[], None] | None] | None = None

    def submit(self, job: Callable[[], None]) -> None:
        if self._jobs is None:
            self._jobs = SimpleQueue()
            detach("coordsvc-sender", partial(self._work, self._jobs))
        self._jobs.put(job)

    def close(self) -> None:
        if self._jobs is not None:
            self._jobs.put(None)
        self._jobs = None

    @staticmethod
    def _work(jobs: SimpleQueue[Callable[[], None] | None]) -> None:
        while (job := jobs.get()) is not None:
            job()
            del job


class ThreadSender:
    """Sends from another thread, since one core cannot keep up with a fast network."""

    def __init__(self, link: Link, limit: WaitLimit, thread: SenderThread) -> None:
        self._link = link
        self._limit = limit
        self._unsent: SimpleQueue[memoryview | None] = SimpleQueue()
        self._closed = False
        self._failure: str | None = None
        self._done = threading.Event()
        thread.submit(self._send)

    def queue(self, data: memoryview) -> None:
        self._unsent.put(data)

    def fill(self, due: memoryview, incoming: Link) -> None:
        while due := due[incoming.receive_some(due) :]:
            self._check()
            await_links(self._limit, receiving=incoming)

    def flush(self) -> None:
        self._unsent.put(None)
        self._done.wait()
        self._check()

    def close(self) -> None:
        self._closed = True
        self._unsent.put(None)
        self._done.wait()

    def _check(self) -> None:
        self._limit.check()
        if self._failure is not None:
            raise StepAborted(self._failure)

    def _send(self) -> None:
        outer = self._limit
        limit = WaitLimit(outer.timeout, lambda: "closed" if self._closed else outer.objection())
        try:
            while (data := self._unsent.get()) is not None:
                self._link.send(data, limit)
        except Exception as error:
            self._failure = describe(error)  # As text, since the traceback holds the arrays.
        finally:
            self._done.set()
