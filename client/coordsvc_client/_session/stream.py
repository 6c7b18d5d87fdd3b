"""One stream of a session, from its Hello to its end."""

import threading
from collections.abc import Callable, Iterator
from queue import SimpleQueue

import grpc

from coordsvc_client._session.duplex import Status, open_duplex
from coordsvc_client._session.state import Session
from coordsvc_proto import wire
from coordsvc_proto.messages import ClientFrame, Hello
from coordsvc_proto.net.address import Address
from coordsvc_proto.net.credentials import Credentials

_METHOD = f"/{wire.SERVICE}/Session"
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
        batches = self._batches(session.stream_opened())
        self._call = open_duplex(channel, _METHOD, batches, credentials.metadata)

    def cancel(self) -> None:
        self._call.cancel()

    def run(self, if_silent: float, if_busy: float, on_welcome: Callable[[], None]) -> Status:
        """Gives up on a Welcome after one of these times."""
        settled = threading.Event()

        def watch() -> None:
            # Starting over would put it at the back of a busy coordinator's queue, and add to it.
            if not settled.wait(if_silent) and not (
                self._call.is_connected() and settled.wait(if_busy - if_silent)
            ):
                self.cancel()

        threading.Thread(target=watch, name="coordsvc-watchdog", daemon=True).start()

        def on_batch(batch: bytes) -> bool:
            self._receive(batch)
            if not self.welcomed and self._session.connected:
                self.welcomed = True
                settled.set()
                on_welcome()
            return self._session.ended is None

        try:
            return self._call.run(on_batch)
        finally:
            settled.set()
            with self._sending:
                self._open = False
                self._session.stream_closed()
            self._wake()
            self._channel.close()

    def _receive(self, batch: bytes) -> None:
        for frame in wire.server_frames(batch):
            if (body := wire.answer_in(frame)) is not None:
                for call_id in frame.call_ids[:]:
                    self._session.receive(call_id, body, frame.mark)

    def _wake(self) -> None:
        if self._wakes.empty():  # Reports go on through an outage, and must not pile up here.
            self._wakes.put(None)

    def _batches(self, hello: Hello) -> Iterator[bytes]:
        """It is pulled at most one batch ahead of sending, so a stalled stream queues no more."""
        yield wire.batch_entry(wire.serialize(ClientFrame(0, hello)))
        while self._open:
            self._wakes.get()
            if batch := self._next_batch():
                if len(batch) >= _BATCH_BYTES:
                    self._wake()
                yield batch

    def _next_batch(self) -> bytes:
        entries: list[bytes] = []
        size = 0
        with self._sending:
            while self._open and size < _BATCH_BYTES and (call := self._session.next_call()):
                entries.append(wire.call_entry(call))
                size += len(entries[-1])
        return b"".join(entries)
