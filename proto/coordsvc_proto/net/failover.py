"""Watches the addresses of a client that has several, to hear at once when it should move.

A leader or a relay that is frozen or cut off closes no connection, and the stream's own pings take
15 s to show that.
"""

import random
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import grpc

from coordsvc_proto.net.address import Address
from coordsvc_proto.net.channel import HEALTH, PATIENCE, open_channel, resolve
from coordsvc_proto.net.credentials import Credentials

# grpc.health.v1's two answers, as bytes, since the client does not depend on its package.
_SERVING, _NOT_SERVING = b"\x08\x01", b"\x08\x02"
_RETRY_INTERVAL = 1.0
_EXIT_PATIENCE = 0.5
# Of the heartbeat timeout. The rest is for reconnecting.
_SHARE_FOR_A_RELAY = 0.6


class FailoverWatch:
    """Call it from one thread. `redirect` is called from others."""

    def __init__(
        self,
        addresses: Sequence[Address],
        credentials: Credentials,
        redirect: Callable[[Address], None],
    ) -> None:
        self._addresses = list(dict.fromkeys(addresses))
        self._credentials = credentials
        self._redirect = redirect
        self._relays: set[Address] = set()
        self._watches: dict[Address, _Watch] = {}
        self._relay_watch: _Watch | None = None
        """Of the relay in use."""

    def on_coordinator(self, named: Address) -> None:
        """The client has been welcomed there."""
        self._relays.discard(named)
        self._stop_relay_watch()
        self._watch_only(set(self._addresses) - {named})

    def on_relay(self, named: Address, numeric: Address, heartbeat_timeout: float) -> None:
        """It leaves the coordinators alone, since the relay is there to spare them connections."""
        self._relays.add(named)
        self._stop_relay_watch()
        self._watch_only(self._relays_before(named))
        if len(self._addresses) > 1:
            # A channel's pings are set when it opens, so tighter ones need a second channel.
            successor = self._addresses[(self._addresses.index(named) + 1) % len(self._addresses)]
            patience = min(heartbeat_timeout * _SHARE_FOR_A_RELAY, PATIENCE) or PATIENCE
            follow = partial(self._await_silence, numeric, patience, successor)
            self._relay_watch = _Watch(named, self._credentials, follow)

    def on_failed_attempt(self) -> None:
        """One may be standing by, and take over while an attempt waits for a silent one."""
        if len(self._addresses) > 1 and self._relay_watch is None:
            self._watch_only(self._addresses)

    def close(self) -> None:
        watches = [*self._watches.values(), *filter(None, [self._relay_watch])]
        self._watch_only(())
        self._stop_relay_watch()
        for watch in watches:
            watch.thread.join(_EXIT_PATIENCE)  # One that takes longer waits for DNS, not in gRPC.

    def _relays_before(self, named: Address) -> set[Address]:
        return self._relays.intersection(self._addresses[: self._addresses.index(named)])

    def _stop_relay_watch(self) -> None:
        if self._relay_watch is not None:
            self._relay_watch.stop()
            self._relay_watch = None

    def _watch_only(self, addresses: Collection[Address]) -> None:
        for each in self._watches.keys() - addresses:
            self._watches.pop(each).stop()
        for each in set(addresses) - self._watches.keys():
            self._watches[each] = _Watch(each, self._credentials, self._await_takeovers)

    def _await_takeovers(self, watch: "_Watch") -> None:
        jitter = random.Random()
        while not watch.stopped.is_set():
            with suppress(OSError):
                for numeric in resolve(watch.named):
                    # A coordinator that never stood by may have another store, which knows nothing
                    # of this job. A relay that has carried it is gone back to as soon as it serves.
                    last = _NOT_SERVING if watch.named in self._relays else None
                    for status in watch.statuses(numeric, PATIENCE):
                        if (last, status) == (_NOT_SERVING, _SERVING):
                            self._redirect(watch.named)
                        last = status
            watch.stopped.wait(_RETRY_INTERVAL * jitter.uniform(0.5, 1))

    def _await_silence(
        self, numeric: Address, patience: float, successor: Address, watch: "_Watch"
    ) -> None:
        # If it never answered, the fault may be in the watch alone.
        answers = sum(1 for _ in watch.statuses(numeric, patience))
        if answers and not watch.stopped.is_set():
            self._redirect(successor)


class _Watch:
    """A thread that follows the health of one address."""

    def __init__(
        self, named: Address, credentials: Credentials, follow: Callable[["_Watch"], None]
    ) -> None:
        self.named = named
        self.stopped = threading.Event()
        self._credentials = credentials
        self._lock = threading.Lock()
        self._call: Any = None
        self.thread = threading.Thread(
            target=follow, args=[self], name="coordsvc-failover", daemon=True
        )
        self.thread.start()

    def stop(self) -> None:
        with self._lock:
            self.stopped.set()
            if self._call is not None:
                self._call.cancel()

    def statuses(self, numeric: Address, patience: float) -> Iterator[bytes]:
        """Until the connection is lost, or the watch is stopped."""
        with self._lock:
            if self.stopped.is_set():
                return
            channel = open_channel(self.named, numeric, self._credentials.tls, patience)
            method: Any = channel.unary_stream(f"/{HEALTH}/Watch")
            self._call = method(b"", metadata=self._credentials.metadata)
        try:
            yield from self._call
        except grpc.RpcError as failure:
            failure.__traceback__ = None  # It is the call itself, which this would keep alive.
        finally:
            with self._lock:
                self._call = None
            channel.close()
