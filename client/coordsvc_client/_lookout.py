"""Watches the coordinators that stand by, to hear at once when one takes over.

A leader that is frozen or cut off closes no connection, and pings take 15 s to show that.
"""

import random
import threading
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

import grpc

from coordsvc_client import _process
from coordsvc_client._address import Address
from coordsvc_client._channel import HEALTH, open_channel, resolve
from coordsvc_client._credentials import Credentials

# grpc.health.v1's two answers, as bytes, since the client does not depend on its package.
_SERVING, _NOT_SERVING = b"\x08\x01", b"\x08\x02"
_RETRY_INTERVAL = 1.0
_EXIT_PATIENCE = 0.5


class Lookout:
    """Call it from one thread. `on_takeover` is called from others."""

    def __init__(self, credentials: Credentials, on_takeover: Callable[[Address], None]) -> None:
        self._credentials = credentials
        self._on_takeover = on_takeover
        self._watches: dict[Address, _Watch] = {}

    def watch_only(self, addresses: Collection[Address]) -> None:
        for each in self._watches.keys() - addresses:
            self._watches.pop(each).stop()
        for each in set(addresses) - self._watches.keys():
            self._watches[each] = _Watch(each, self._credentials, self._on_takeover)

    def close(self) -> None:
        watches = list(self._watches.values())
        self.watch_only(())
        for watch in watches:
            watch.thread.join(_EXIT_PATIENCE)  # One that takes longer waits for DNS, not in gRPC.


class _Watch:
    def __init__(
        self, named: Address, credentials: Credentials, on_takeover: Callable[[Address], None]
    ) -> None:
        self._credentials = credentials
        self._named = named
        self._on_takeover = on_takeover
        self._lock = threading.Lock()
        self._stopped = threading.Event()
        self._call: Any = None
        self.thread = threading.Thread(target=self._run, name="coordsvc-lookout", daemon=True)
        self.thread.start()

    def stop(self) -> None:
        with self._lock:
            self._stopped.set()
            if self._call is not None:
                self._call.cancel()

    def _run(self) -> None:
        jitter = random.Random()
        while not self._stopped.is_set():
            with suppress(OSError):
                for numeric in resolve(self._named):
                    self._follow(numeric)
            self._stopped.wait(_RETRY_INTERVAL * jitter.uniform(0.5, 1))

    def _follow(self, numeric: Address) -> None:
        with self._lock:
            if self._stopped.is_set():
                return
            _process.note_peer(numeric)
            channel = open_channel(self._named, numeric, self._credentials.tls)
            method: Any = channel.unary_stream(f"/{HEALTH}/Watch")
            self._call = method(b"", metadata=self._credentials.metadata)
        # One that never stood by may have another store, which knows nothing of this job.
        last = None
        try:
            for status in self._call:
                if (last, status) == (_NOT_SERVING, _SERVING):
                    self._on_takeover(self._named)
                last = status
        except grpc.RpcError as failure:
            failure.__traceback__ = None  # It is the call itself, which this would keep alive.
        finally:
            with self._lock:
                self._call = None
            channel.close()
