"""Reports a task's calls to the chaos run or the test that started it, over a Unix socket.

It is imported only where `COORDSVC_PROBE` names that socket. `coordsvc_proto.probe` has the frames.
"""

import itertools
import json
import os
import socket
import threading
import time
import weakref
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from coordsvc_client._errors import InvalidRequest
from coordsvc_client._host.tracing import watch
from coordsvc_client._session.caller import Caller
from coordsvc_proto import messages as m
from coordsvc_proto import wire
from coordsvc_proto.probe import DIGEST, GO, HEADER, VERSION, Answered, Frame, Go

GATED = m.BeginLoop | m.Barrier | m.SetupBarrier | m.SideBarrier

_open: "weakref.WeakSet[Probe]" = weakref.WeakSet()


class Probe:
    def __init__(self, path: str, hello: m.Hello, address: str, signal: int | None) -> None:
        self._path, self._task_id = path, hello.task_id
        self._socket = socket.socket(socket.AF_UNIX)
        self._numbers = itertools.count(1)
        # Reentrant, since a signal handler may call in while its own thread is inside.
        self._sending, self._at_gate = threading.RLock(), threading.RLock()
        _open.add(self)
        greeting: dict[str, object] = {"job": hello.job, "task": hello.task_id}
        greeting |= {"launch_id": hello.launch_id, "address": address, "signal": signal}
        greeting["group_size"] = hello.group_size
        try:
            reply = self._exchange_lines(self._socket, greeting)
        except (OSError, ValueError):
            reply = {"refusal": f"nothing answers at COORDSVC_PROBE ({path}); unset that variable"}
        if reply["refusal"]:
            self.close()
            raise InvalidRequest(reply["refusal"])
        self._gated: bool = reply["gated"]
        self._routes: bool = reply["routes"]

    def attach(self, caller: Caller) -> None:
        """Once it has connected."""
        assert caller.session.welcome is not None
        self._send(Frame.CONNECTED, caller.session.welcome.incarnation)
        watch(caller, self)

    def asked(self, request: m.Request) -> Answered:
        return self._ask(Frame.ASKED, request)[0]

    def asked_to_end(self, request: m.Barrier) -> tuple[Answered, Answered | None]:
        assert request.begin_loop is not None
        answered, go = self._ask(Frame.ASKED, request)
        if go is Go.SEND_BARRIER_ALONE:
            return answered, None
        return answered, self._ask(Frame.ASKED_AHEAD, request.begin_loop)[0]

    def awaited(self) -> None:
        self._send(Frame.AWAITED, 0)

    def disconnected(self) -> None:
        self._send(Frame.DISCONNECTED, 0)

    def route(self, peer: int, host: str, port: int) -> tuple[str, int]:
        """Where to connect, to reach that task's data port."""
        if self._routes:
            # Once the run is over, so are its proxies.
            with socket.socket(socket.AF_UNIX) as line, suppress(OSError, ValueError):
                question = {"route": (self._task_id, peer, host, port)}
                host, port = self._exchange_lines(line, question)
        return host, port

    @contextmanager
    def waiting(self, what: str) -> Iterator[None]:
        self._write(Frame.PEER_WAIT_BEGAN, number := next(self._numbers), what.encode(), False)
        try:
            yield
        finally:
            self._write(Frame.PEER_WAIT_ENDED, number, b"", False)

    def close(self) -> None:
        self._socket.close()

    def _exchange_lines(self, connection: socket.socket, message: Mapping[str, object]) -> Any:
        connection.setblocking(True)  # Whatever default timeout the program has set.
        connection.connect(self._path)
        connection.sendall(json.dumps({"version": VERSION, **message}).encode() + b"\n")
        with connection.makefile("rb") as lines:
            return json.loads(lines.readline())

    def _ask(self, kind: Frame, request: m.Request) -> tuple[Answered, Go | None]:
        number, gated = next(self._numbers), self._gated and isinstance(request, GATED)

        def answered(answer: m.Answer | None) -> None:
            if answer is None:
                self._send(Frame.CANCELLED, number)
            else:
                body = m.ServerFrame((), (), _brief_answer(answer))
                self._send(Frame.ANSWERED, number, body, gated)

        call = m.Call(number, _brief_request(request))
        return answered, self._send(kind, number, call, gated and kind is Frame.ASKED)

    def _send(
        self, kind: Frame, number: int, value: object = None, gated: bool = False
    ) -> Go | None:
        body = b"" if value is None else wire.serialize(value)
        if not gated:
            self._write(kind, number, body, gated)
            return None
        # It blocks an event loop too: a wait that could be cancelled would be a new way to fail.
        with self._at_gate, suppress(OSError):
            self._write(kind, number, body, gated)
            while len(word := self._socket.recv(GO.size, socket.MSG_WAITALL)) == GO.size:
                whose, go = GO.unpack(word)
                # Others are for an earlier wait, which a signal handler ended with an exception.
                if whose == number and (go == Go.RETURN) == (kind is Frame.ANSWERED):
                    return Go(go)
        return None

    def _write(self, kind: Frame, number: int, body: bytes, gated: bool) -> None:
        with self._sending, suppress(OSError):
            header = HEADER.pack(kind, time.monotonic(), number, gated, len(body))
            self._socket.sendall(header + body, getattr(socket, "MSG_NOSIGNAL", 0))


def _digest(data: bytes) -> bytes:
    return data and DIGEST.pack(len(data), zlib.crc32(data))


def _digests(by_task: dict[int, bytes]) -> dict[int, bytes]:
    return {task_id: _digest(data) for task_id, data in by_task.items()}


def _brief_request(request: m.Request) -> m.Request:
    if isinstance(request, m.Barrier | m.SetupBarrier | m.SideBarrier) and request.payload:
        return replace(request, payload=_digest(request.payload))
    if isinstance(request, m.SetKey):
        return replace(request, value=_digest(request.value))
    return request


def _brief_answer(answer: m.Answer) -> m.Answer:
    if isinstance(answer, m.Released):
        return replace(answer, payloads=_digests(answer.payloads))
    if isinstance(answer, m.RoundStarted):
        return replace(answer, metadata=_digests(answer.metadata))
    return answer if isinstance(answer, m.Error) else m.Done()


def _after_fork_in_child() -> None:
    """The socket's end is how a death is seen, so a data loader must not keep it open."""
    for probe in list(_open):
        probe.close()


os.register_at_fork(after_in_child=_after_fork_in_child)
