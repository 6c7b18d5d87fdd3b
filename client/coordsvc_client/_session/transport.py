"""Keeps a session connected over gRPC, from a thread of its own.

It uses the blocking API: that goes on while the caller's event loop is busy with a training step,
and it cannot disturb a program's own use of `grpc.aio`, which supports one loop a process.
"""

import logging
import random
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import grpc

from coordsvc_client._host import fork_safety
from coordsvc_client._session.route import RoutedSession
from coordsvc_proto.messages import Error, ErrorCode
from coordsvc_proto.net.address import Address
from coordsvc_proto.net.channel import local_host, open_channel, start_grpc, try_resolve
from coordsvc_proto.net.credentials import Credentials
from coordsvc_proto.net.dialler import Dial, Dialler, GiveUp, Pause, Resolve
from coordsvc_proto.net.failover import FailoverWatch

if TYPE_CHECKING:
    from coordsvc_client._session.stream import Stream

_log = logging.getLogger("coordsvc_client")

_QUIET_OUTAGE = 5.0
_FINAL_CODES = {
    grpc.StatusCode.UNIMPLEMENTED: (ErrorCode.UNAVAILABLE, "is no coordinator; check the address"),
    grpc.StatusCode.INVALID_ARGUMENT: (ErrorCode.INVALID_REQUEST, "cannot read this client"),
}


class GrpcTransport:
    def __init__(
        self,
        session: RoutedSession,
        addresses: list[Address],
        connect_timeout: float | None,
        credentials: Credentials,
    ) -> None:
        self._session = session
        self._connect_timeout = connect_timeout
        self._credentials = credentials
        # Its own generator: workers that seed `random` alike would otherwise retry in step.
        self._dialler = Dialler(addresses, connect_timeout, random.Random().random)
        self._thread = threading.Thread(target=self._run, name="coordsvc-client", daemon=True)
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._wake = threading.Event()
        """Cuts short the pause between two attempts."""
        self._failover = FailoverWatch(addresses, credentials, self._redirect)
        self._abandoned = False
        """A redirect has overtaken the step under way."""
        self._stream: Stream | None = None
        self._on_closed: list[Callable[[], None]] | None = None
        """Who waits for the thread to end, while it runs."""
        self._warned = self._warned_of_leaving = False

    def start(self) -> None:
        fork_safety.register(self)
        start_grpc()
        self._on_closed = []
        self._thread.start()

    def close(self, on_closed: Callable[[], None]) -> None:
        with self._lock:
            self._closing.set()
            self._wake.set()
            if self._stream is not None:
                self._stream.cancel()
            if self._on_closed is None:
                on_closed()
            else:
                self._on_closed.append(on_closed)

    @property
    def _wanted(self) -> bool:
        return self._session.ended is None and not self._closing.is_set()

    def _run(self) -> None:
        try:
            while self._wanted:
                self._take_step()
        except Exception as error:
            _log.exception("the connection to the coordinator failed")
            message = f"the connection to the coordinator failed with {error!r}; connect again"
            self._session.end(Error(ErrorCode.UNAVAILABLE, message))
        finally:
            self._failover.close()
            fork_safety.unregister(self)
            with self._lock:
                waiting, self._on_closed = self._on_closed or [], None
            for on_closed in waiting:
                on_closed()

    def _take_step(self) -> None:
        with self._lock:
            if not self._wanted:
                return
            self._abandoned = False
            self._wake.clear()
            step = self._dialler.next_step(time.monotonic())
        match step:
            case Resolve(named):
                self._dialler.resolved(try_resolve(named))
            case Dial():
                self._converse(step)
            case Pause(seconds, outage_seconds):
                self._warn_of_outage(outage_seconds)
                self._wake.wait(seconds)
            case GiveUp(outage_seconds):
                message = (
                    f"no coordinator answered at {self._dialler.where} for {outage_seconds:.1f} s "
                    f"({self._dialler.failure}); start one with coordsvc serve, check the address, "
                    "or raise connect_timeout"
                )
                self._session.end(Error(ErrorCode.UNAVAILABLE, message))

    def _redirect(self, named: Address) -> None:
        with self._lock:
            if self._dialler.redirect(named):
                self._abandoned = True
                self._wake.set()
                if self._stream is not None:
                    self._stream.cancel()

    def _warn_of_outage(self, waited: float) -> None:
        if waited < _QUIET_OUTAGE or self._warned_of_leaving:
            return
        where, failure = self._dialler.where, self._dialler.failure
        if self._session.leaving_as_done:
            self._warned_of_leaving = True
            task_id, timeout = self._session.hello.task_id, self._connect_timeout
            _log.warning(
                "%s is waiting to be recorded as done by a coordinator at %s (%s), %s",
                "this observer" if task_id is None else f"task {task_id}",
                where,
                failure,
                "for as long as that takes, since connect_timeout is None"
                if timeout is None
                else f"for at most {timeout - waited:.0f} s more, as connect_timeout allows",
            )
        elif not self._warned:
            self._warned = True
            _log.warning("waiting for a coordinator at %s (%s)", where, failure)

    def _converse(self, dial: Dial) -> None:
        """Runs one stream to its end."""
        # They load protobuf. That spares a process that never connects, such as a data loader, and
        # on this thread it blocks no event loop.
        from coordsvc_client._session.stream import Stream
        from coordsvc_proto.net.tls_diagnosis import why_denied

        named, numeric, tls = dial.named, dial.numeric, self._credentials.tls
        with self._lock:
            if not self._wanted or self._abandoned:
                return
            self._session.route_from(local_host(numeric))
            channel = open_channel(named, numeric, tls)
            stream = self._stream = Stream(self._session, named, channel, self._credentials)
        code, details = stream.run(dial.timeout, dial.timeout_if_busy, lambda: self._welcomed(dial))
        if why := why_denied(
            numeric, tls, code, details, reached_before=self._dialler.has_connected
        ):
            self._session.end(Error(ErrorCode.ACCESS_DENIED, f"{named} {why}"))
        elif code in _FINAL_CODES:
            ours, meaning = _FINAL_CODES[code]
            self._session.end(Error(ours, f"{named} {meaning} ({details})"))
        cancelled = code is grpc.StatusCode.CANCELLED
        self._dialler.ended(f"{named} did not answer" if cancelled else details)
        if not stream.welcomed and self._wanted:
            self._failover.on_failed_attempt()

    def _welcomed(self, dial: Dial) -> None:
        self._dialler.connected()
        self._warned = self._warned_of_leaving = False
        if (relayed := self._session.relayed) is None:
            self._failover.on_coordinator(dial.named)
        else:
            self._failover.on_relay(dial.named, dial.numeric, relayed.heartbeat_timeout)
