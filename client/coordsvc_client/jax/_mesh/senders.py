"""Two ways to go on sending while receiving. Without that, a ring jams when its buffers fill."""

from collections import deque
from queue import SimpleQueue

from coordsvc_client.jax._executor import spawn
from coordsvc_client.jax._mesh.links import Link, Patience, await_links


class InlineSender:
    """Sends whenever its caller waits. For small sums, which a thread would only delay."""

    def __init__(self, link: Link, patience: Patience) -> None:
        self._link = link
        self._patience = patience
        self._unsent: deque[memoryview] = deque()

    def queue(self, data: memoryview) -> None:
        self._unsent.append(data)

    def fill(self, due: memoryview, incoming: Link) -> None:
        unsent = self._unsent
        while due:
            self._patience.check()
            sent = self._link.send_some(unsent[0]) if unsent else 0
            if sent and (rest := unsent.popleft()[sent:]):
                unsent.appendleft(rest)
            received = incoming.receive_some(due)
            due = due[received:]
            if not sent and not received:
                sending = self._link if unsent else None
                await_links(self._patience, sending=sending, receiving=incoming)

    def flush(self) -> None:
        while self._unsent:
            self._link.send(self._unsent.popleft(), self._patience)

    def close(self) -> None:
        pass


class ThreadSender:
    """Sends from a thread of its own, since one core cannot keep up with a fast network."""

    def __init__(self, link: Link, patience: Patience) -> None:
        self._link = link
        self._patience = patience
        self._unsent: SimpleQueue[memoryview | None] = SimpleQueue()
        self._closed = False
        self._sending = spawn("coordsvc-sender", self._send)

    def queue(self, data: memoryview) -> None:
        self._unsent.put(data)

    def fill(self, due: memoryview, incoming: Link) -> None:
        self._patience.check()
        incoming.receive_into(due, self._patience)

    def flush(self) -> None:
        self._unsent.put(None)
        self._sending.result()

    def close(self) -> None:
        self._closed = True
        self._unsent.put(None)
        self._sending.exception()

    def _send(self) -> None:
        outer = self._patience
        patience = Patience(outer.timeout, lambda: "closed" if self._closed else outer.objection())
        while (data := self._unsent.get()) is not None:
            self._link.send(data, patience)
