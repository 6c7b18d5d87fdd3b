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
from coordsvc_proto.net.address import Address, starting_with
from coordsvc_proto.net.backoff import Outage
from coordsvc_proto.net.channel import local_host, open_channel, resolve, start_grpc
from coordsvc_proto.net.credentials import Credentials
from coordsvc_proto.net.failover import Lookout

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
        self._addresses = addresses
        self._connect_timeout = connect_timeout
        self._credentials = credentials
        # Its own generator: workers that seed `random` alike would otherwise retry in step.
        self._random = random.Random()
        self._thread = threading.Thread(target=self._run, name="coordsvc-client", daemon=True)
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._look_up = threading.Event()
        """Cuts short the pause between two attempts."""
        self._lookout = Lookout(addresses, credentials, self._move_to)
        self._new_leader: Address | None = None
        self._stream: Stream | None = None
        self._on_closed: list[Callable[[], None]] | None = None
        """Who waits for the thread to end, while it runs."""
        self._last_failure = "not tried yet"

    def start(self) -> None:
        fork_safety.register(self)
        start_grpc()
        self._on_closed = []
        self._thread.start()

    def close(self, on_closed: Callable[[], None]) -> None:
        with self._lock:
            self._closing.set()
            self._look_up.set()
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
                self._ride_out_one_outage()
        except Exception as error:
            _log.exception("the connection to the coordinator failed")
            message = f"the connection to the coordinator failed with {error!r}; connect again"
            self._session.end(Error(ErrorCode.UNAVAILABLE, message))
        finally:
            self._lookout.close()
            fork_safety.unregister(self)
            with self._lock:
                waiting, self._on_closed = self._on_closed or [], None
            for on_closed in waiting:
                on_closed()

    def _ride_out_one_outage(self) -> None:
        """Returns once a connection has been made and lost again, or is no longer wanted."""
        began = time.monotonic()
        outage = Outage(began, self._connect_timeout, self._random.random)
        where = ",".join(map(str, self._addresses))
        warned = warned_of_leaving = False
        while not self._try_each_address(outage) and self._wanted:
            now = time.monotonic()
            if (delay := outage.delay_after_failure(now)) is None:
                message = (
                    f"no coordinator answered at {where} for {now - began:.1f} s "
                    f"({self._last_failure}); start one with coordsvc serve, check the address, "
                    "or raise connect_timeout"
                )
                self._session.end(Error(ErrorCode.UNAVAILABLE, message))
                return
            if now - began >= _QUIET_OUTAGE and not warned_of_leaving:
                if self._session.leaving_as_done:
                    warned_of_leaving = True
                    self._warn_of_leaving(where, now - began)
                elif not warned:
                    warned = True
                    _log.warning("waiting for a coordinator at %s (%s)", where, self._last_failure)
            self._look_up.wait(delay)

    def _move_to(self, named: Address) -> None:
        with self._lock:
            if self._stream is not None and self._stream.named != named:
                self._stream.cancel()
            self._new_leader = named
            self._look_up.set()

    def _warn_of_leaving(self, where: str, waited: float) -> None:
        task_id, timeout = self._session.hello.task_id, self._connect_timeout
        _log.warning(
            "%s is waiting to be recorded as done by a coordinator at %s (%s), %s",
            "this observer" if task_id is None else f"task {task_id}",
            where,
            self._last_failure,
            "for as long as that takes, since connect_timeout is None"
            if timeout is None
            else f"for at most {timeout - waited:.0f} s more, as connect_timeout allows",
        )

    def _try_each_address(self, outage: Outage) -> bool:
        with self._lock:
            if not self._wanted:
                return False
            if self._new_leader is not None:
                self._addresses = starting_with(self._new_leader, self._addresses)
            self._new_leader = None
            self._look_up.clear()
        for named in self._addresses:
            try:
                candidates = resolve(named)
            except OSError as error:
                self._last_failure = f"cannot resolve {named.host}: {error}"
                continue
            for numeric in candidates:
                if self._converse(named, numeric, outage):
                    # The one that worked is the likeliest to work again within the grace period.
                    self._addresses = starting_with(named, self._addresses)
                    return True
        return False

    def _converse(self, named: Address, numeric: Address, outage: Outage) -> bool:
        """Runs one stream to its end. Says whether the coordinator welcomed it."""
        # They load protobuf. That spares a process that never connects, such as a data loader, and
        # on this thread it blocks no event loop.
        from coordsvc_client._session.stream import Stream
        from coordsvc_proto.net.tls_diagnosis import why_denied

        with self._lock:
            if not self._wanted or self._new_leader not in (None, named):
                return False
            self._session.route_from(local_host(numeric))
            channel = open_channel(named, numeric, self._credentials.tls)
            stream = self._stream = Stream(self._session, named, channel, self._credentials)
        now = time.monotonic()
        patience = (outage.attempt_timeout(now), outage.longest_attempt(now))
        code, details = stream.run(*patience, lambda: self._on_welcome(named, numeric))
        reached = self._session.welcome is not None
        if why := why_denied(numeric, self._credentials.tls, code, details, reached_before=reached):
            self._session.end(Error(ErrorCode.ACCESS_DENIED, f"{named} {why}"))
        elif code in _FINAL_CODES:
            ours, meaning = _FINAL_CODES[code]
            self._session.end(Error(ours, f"{named} {meaning} ({details})"))
        elif code is grpc.StatusCode.CANCELLED:
            self._last_failure = f"{named} did not answer"
        else:
            self._last_failure = details
        if not stream.welcomed and self._wanted:
            self._lookout.on_failed_attempt()
        return stream.welcomed

    def _on_welcome(self, named: Address, numeric: Address) -> None:
        if (relayed := self._session.relayed) is None:
            self._lookout.on_coordinator(named)
        else:
            self._lookout.on_relay(named, numeric, relayed.heartbeat_timeout)
