"""A gRPC call that streams bytes both ways.

grpcio's blocking API passes each message through a third thread and several locks. So on the
releases that it has been tried with, we use the layer below, which is private. Any other release
gets the public API. docs/reference/performance.md says how much that saves.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from queue import SimpleQueue
from typing import Any, Protocol

import grpc

# Raise it once tests/integration/processes passes with a newer grpcio.
NEWEST_TRIED = (1, 86)

Metadata = Sequence[tuple[str, str]]
Status = tuple[grpc.StatusCode, str]

ENDED: Status = (grpc.StatusCode.OK, "the stream ended")
_CODES = {code.value[0]: code for code in grpc.StatusCode}


class Duplex(Protocol):
    def run(self, on_message: Callable[[bytes], bool]) -> Status:
        """Until the call ends, or `on_message` returns False. Then the channel may be closed."""

    def cancel(self) -> None:
        """From any thread."""

    def is_connected(self) -> bool:
        """The other end's gRPC is known to have answered, though its handler may not have."""


def open_duplex(
    channel: grpc.Channel, method: str, messages: Iterator[bytes], metadata: Metadata
) -> Duplex:
    """Another thread pulls from `messages`, at most one ahead of what gRPC can send."""
    release = tuple(map(int, grpc.__version__.split(".")[:2]))
    # Tracing libraries wrap channels, and should see this call too.
    plain = type(channel).__module__ == "grpc._channel"
    kind = _DirectCall if plain and release <= NEWEST_TRIED else _PublicCall
    return kind(channel, method, messages, metadata)


class _PublicCall:
    def __init__(
        self, channel: Any, method: str, messages: Iterator[bytes], metadata: Metadata
    ) -> None:
        self._call = channel.stream_stream(method)(messages, metadata=metadata)

    def run(self, on_message: Callable[[bytes], bool]) -> Status:
        try:
            all(map(on_message, self._call))
        except grpc.RpcError as failure:
            failure.__traceback__ = None  # It is the call itself, which this would keep alive.
            return failure.code(), str(failure.details())
        finally:
            self._call.cancel()
            # The call's finalizer takes a lock. Left until the interpreter exits, it would hang
            # if one of gRPC's threads had been stopped while holding that.
            self._call = None
        return ENDED

    def cancel(self) -> None:
        if (call := self._call) is not None:
            call.cancel()

    def is_connected(self) -> bool:
        return False  # The public way to ask starts a thread, which fails if the channel closes.


class _DirectCall:
    """It takes all of its channel's events, so the channel must have no other call.

    Callers do not send from their own thread, though that would be quicker still: a signal
    handler that raised inside `operate` would leave the channel locked for ever.
    """

    def __init__(
        self, channel: Any, method: str, messages: Iterator[bytes], metadata: Metadata
    ) -> None:
        from grpc._cython import cygrpc  # type: ignore[attr-defined]

        self._cygrpc = cygrpc
        self._channel = channel._channel
        self._next_event = self._channel.next_call_event
        opening = cygrpc.SendInitialMetadataOperation(metadata, 0)
        batches = (
            ((opening, cygrpc.ReceiveStatusOnClientOperation(0)), "ended"),
            ((cygrpc.ReceiveInitialMetadataOperation(0),), None),
        )
        self._call = self._channel.integrated_call(
            0, method.encode(), None, None, metadata, None, batches
        )
        self._may_send: SimpleQueue[bool] = SimpleQueue()
        self._may_send.put(True)
        sender = threading.Thread(target=self._send, args=(messages,), name="coordsvc-stream")
        sender.daemon = True
        sender.start()

    def run(self, on_message: Callable[[bytes], bool]) -> Status:
        try:
            status, reading = None, self._read()
            while status is None or reading:
                event = self._next_event()
                if event.tag == "sent":
                    self._may_send.put(event.success)
                elif event.tag == "received":
                    message = event.batch_operations[0].message()
                    if message is not None and not on_message(message):
                        return ENDED
                    reading = message is not None and self._read()
                elif event.tag == "ended":
                    status = event.batch_operations[1]
            code = _CODES.get(status.code(), grpc.StatusCode.UNKNOWN)
            return ENDED if code is grpc.StatusCode.OK else (code, status.details())
        finally:
            self._wind_up()

    def cancel(self) -> None:
        self._call.cancel(self._cygrpc.StatusCode.cancelled, "cancelled by the client")

    def is_connected(self) -> bool:
        try:
            state: int = self._channel.check_connectivity_state(False)
        except ValueError:  # It has been closed.
            return False
        return state == grpc.ChannelConnectivity.READY.value[0]

    def _read(self) -> bool:
        started: bool = self._call.operate((self._cygrpc.ReceiveMessageOperation(0),), "received")
        return started

    def _send(self, messages: Iterator[bytes]) -> None:
        try:
            for message in messages:
                if not self._may_send.get():
                    return
                self._call.operate((self._cygrpc.SendMessageOperation(message, 0),), "sent")
        except Exception:
            self.cancel()
            raise

    def _wind_up(self) -> None:
        """Takes the remaining events, which closing the channel would wait for."""
        self.cancel()
        self._may_send.put(False)
        # An empty batch is refused once no event is due. Until then, it and another will come.
        while self._call.operate((), None):
            self._next_event()
            self._next_event()
