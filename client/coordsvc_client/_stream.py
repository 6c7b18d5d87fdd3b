"""One stream of a session, from its Hello to its end."""

import threading
from collections.abc import Callable, Iterator
from queue import SimpleQueue
from typing import Any

import grpc

from coordsvc_client._address import Address
from coordsvc_client._credentials import Credentials
from coordsvc_client._session import Session
from coordsvc_proto import wire
from coordsvc_proto.messages import ClientFrame, Hello, ServerFrame

_BATCH_BYTES = 1 << 20


class Stream:
    def __init__(
        self,
        session: Session,
        named: Address,
        channel: grpc.Channel,
        credentials: Credentials,
    ) -> None:
        self.named = named
        self.welcomed = False
        self._session = session
        self._open = True
        # The sender of a dead stream may outlive it, and must not take the next one's calls.
        self._sending = threading.Lock()
        self._wakes: SimpleQueue[None] = SimpleQueue()
        session.wake = self._wake
        self._channel = channel
        method: Any = self._channel.stream_stream(f"/{wire.SERVICE}/Session")
        self._call: Any = method(
            self._batches(session.stream_opened()), metadata=credentials.metadata
        )

    def cancel(self) -> None:
        if (call := self._call) is not None:
            call.cancel()

    def run(
        self, welcome_timeout: float, on_welcome: Callable[[], None]
    ) -> tuple[grpc.StatusCode, str]:
        watchdog = threading.Timer(welcome_timeout, self.cancel)
        watchdog.daemon = True
        watchdog.start()
        try:
            for batch in self._call:
                for raw in wire.server_frames(batch):
                    if raw.WhichOneof("body") is None and not any(raw.call_ids):
                        continue  # News from a later revision, which no call waits for.
                    frame = wire.decode(ServerFrame, raw)
                    for call_id in frame.call_ids:
                        self._session.receive(call_id, frame.body, frame.mark)
                if self._session.ended is not None:
                    break
                if not self.welcomed and self._session.connected:
                    self.welcomed = True
                    watchdog.cancel()
                    on_welcome()
        except grpc.RpcError as failure:
            failure.__traceback__ = None  # It is the call itself, which this would keep alive.
            return failure.code(), str(failure.details())
        finally:
            watchdog.cancel()
            with self._sending:
                self._open = False
                self._session.stream_closed()
            self._wake()
            self._channel.close()
            # The call's finalizer takes a lock. Left until the interpreter exits, it would hang
            # if one of gRPC's threads had been stopped while holding that.
            self._call = None
        return grpc.StatusCode.OK, "the stream ended"

    def _wake(self) -> None:
        if self._wakes.empty():  # Reports go on through an outage, and must not pile up here.
            self._wakes.put(None)

    def _batches(self, hello: Hello) -> Iterator[bytes]:
        """gRPC pulls from this only when it can send, so a stalled stream queues nothing here."""
        yield wire.batch_entry(wire.serialize(ClientFrame(0, hello)))
        while self._open:
            self._wakes.get()
            while batch := self._next_batch():
                yield batch

    def _next_batch(self) -> bytes:
        entries: list[bytes] = []
        size = 0
        with self._sending:
            while self._open and size < _BATCH_BYTES and (call := self._session.next_call()):
                entries.append(wire.batch_entry(wire.serialize(ClientFrame(0, call))))
                size += len(entries[-1])
        return b"".join(entries)
