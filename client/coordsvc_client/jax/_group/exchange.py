"""The messages between a group's processes. They all go by way of the first, as lines of JSON."""

import json
import math
import select
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Protocol

from coordsvc_client.jax._errors import MateGone, StepAborted
from coordsvc_client.jax._group.tally import Answers, Tally
from coordsvc_client.jax._mesh.links import Link, WaitLimit

_LOOK_UP_EVERY = 0.1

Words = list[Any] | None


class Listener(Protocol):
    def on_notice(self) -> None: ...

    def on_failure(self, cause: str) -> None: ...

    def on_tick(self) -> None: ...


class Exchange:
    """Any thread may use it. Its own thread reads, and calls the listener."""

    def __init__(self, links: dict[int, Link], rank: int, tasks: range, listener: Listener) -> None:
        self._links, self._rank, self._tasks = dict(links), rank, tasks
        self._listener = listener
        self._tally = Tally(len(tasks))
        self._lock = threading.RLock()
        self._awaited: dict[str, Future[Words]] = {}
        self._gone: str | None = None
        self._have_left: set[int] = set()
        self._closed = False
        for link in links.values():
            # A silent path must not end the group, which may hold the only state.
            link.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 0)
        # It may outlast the program, and touches no array, so the exit must not wait for it.
        threading.Thread(target=self._read, name="coordsvc-mates", daemon=True).start()

    @property
    def linked(self) -> list[int]:
        """The tasks whose links with this one are still open."""
        return [self._tasks[rank] for rank in list(self._links)]

    def has_left(self, task_id: int) -> bool:
        return task_id in self._have_left

    def give(self, topic: str, word: Any) -> Future[Words]:
        """The future has all the words, None after `withdraw`, or `MateGone`."""
        future: Future[Words] = Future()
        with self._lock:
            if self._gone is not None:
                raise MateGone(self._gone)
            self._awaited[topic] = future
            self._tell_first("give", topic, word)
        return future

    def withdraw(self, topic: str) -> None:
        with self._lock:
            self._tell_first("withdraw", topic, None)

    def share_notice(self) -> None:
        with self._lock:
            self._tell_first("notice", "", None)

    def leave(self, failure: str | None) -> None:
        with self._lock:
            self._tell_first("left", "", [self._tasks[self._rank], failure])

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._end_agreements("this process has left its group")
            for link in self._links.values():
                link.close()

    def _tell_first(self, *message: Any) -> None:
        if self._rank:
            self._send(0, *message)
        else:
            self._handle(0, *json.loads(json.dumps(message)))  # As the others will see it.

    def _send(self, rank: int, *message: Any) -> None:
        if link := self._links.get(rank):
            limit = WaitLimit(math.inf, lambda: "closed" if self._closed else None)
            with suppress(StepAborted):  # The reader finds that too.
                link.send(json.dumps(message).encode() + b"\n", limit)

    def _handle(self, sender: int, kind: str, topic: str, word: Any) -> None:
        if kind == "give":
            self._answer(topic, self._tally.give(topic, sender, word))
        elif kind == "withdraw":
            self._answer(topic, self._tally.withdraw(topic, sender))
        elif kind == "answer":
            if (future := self._awaited.pop(topic, None)) is not None:
                future.set_result(word)
        else:
            for rank in list(self._links) if self._rank == 0 else ():
                self._send(rank, kind, topic, word)
            if kind == "notice":
                self._listener.on_notice()
            else:
                self._on_leaving(*word)

    def _answer(self, topic: str, answers: Answers) -> None:
        for rank, words in sorted(answers.items(), reverse=True):
            if rank:
                self._send(rank, "answer", topic, words)
            else:
                self._handle(0, "answer", topic, words)

    def _on_leaving(self, task_id: int, failure: str | None) -> None:
        self._have_left.add(task_id)
        cause = f"task {task_id}, of the same group, {failure or 'has left'}"
        if failure and task_id != self._tasks[self._rank]:
            self._listener.on_failure(cause)
        self._end_agreements(cause)

    def _end_agreements(self, cause: str) -> None:
        self._gone = self._gone or cause
        while self._awaited:
            self._awaited.popitem()[1].set_exception(MateGone(cause))

    def _read(self) -> None:
        unread, piece = {rank: bytearray() for rank in self._links}, memoryview(bytearray(1 << 16))
        while not self._closed:
            poll = select.poll()
            for link in self._links.values():
                with suppress(ValueError):  # It has just been closed.
                    poll.register(link.socket, select.POLLIN)
            poll.poll(_LOOK_UP_EVERY * 1000)
            for rank, link in list(self._links.items()):
                try:
                    while count := link.receive_some(piece):
                        unread[rank] += piece[:count]
                        if b"\n" in piece[:count].tobytes():
                            *lines, unread[rank] = unread[rank].split(b"\n")
                            self._locked(self._handle, ((rank, *json.loads(x)) for x in lines))
                except StepAborted:
                    self._locked(self._on_hang_up, [(rank,)])
            self._listener.on_tick()

    def _locked(self, handle: Callable[..., None], calls: Any) -> None:
        with self._lock:
            for arguments in () if self._closed else calls:
                handle(*arguments)

    def _on_hang_up(self, rank: int) -> None:
        self._links.pop(rank).close()
        if (task_id := self._tasks[rank]) not in self._have_left:
            self._handle(rank, "left", "", [task_id, "has exited"])
