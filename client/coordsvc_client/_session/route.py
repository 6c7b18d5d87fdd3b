"""What a client knows of its way to the coordinator, which may lead through relays."""

from coordsvc_client._session.state import Session
from coordsvc_proto import messages as m
from coordsvc_proto.net.channel import is_loopback


class RoutedSession(Session):
    relayed: m.Relayed | None = None
    """From the latest Welcome."""
    _own_host = ""

    def route_from(self, host: str | None) -> None:
        """Takes this machine's address on the stream that is about to open."""
        self._own_host = host or self._own_host

    def receive(self, call_id: int, body: m.ServerBody, mark: bytes = b"") -> None:
        if not call_id and isinstance(body, m.Welcome):
            # First, since the Welcome lets `connect` return.
            self.relayed, self.local_host = body.relayed, self._own_host
            if body.relayed is not None and is_loopback(self._own_host):
                self.local_host = body.relayed.host or self._own_host
        super().receive(call_id, body, mark)
