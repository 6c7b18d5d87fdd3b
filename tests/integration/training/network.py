"""Makes chosen connections between the workers in this process fail."""

import socket
from collections import Counter
from contextlib import suppress

from coordsvc_client.jax._mesh.links import Link
from coordsvc_client.jax._mesh.port import DataPort


class Network:
    """`refuses` and `resets` say, of a caller and a callee, whether that connection fails."""

    def __init__(self, monkeypatch):
        self.refuses = self.resets = lambda caller, callee: False
        self.fired = Counter()
        self._closed_port = socket.socket()
        self._closed_port.bind(("127.0.0.1", 0))
        dial, send_some = DataPort.dial, Link.send_some

        def diverted(port, peer, *arguments):
            ends = (port.endpoint.task_id, peer.task_id)
            if self.refuses(*ends):
                self.fired[ends] += 1
                peer = peer._replace(port=self._closed_port.getsockname()[1])
            link = dial(port, peer, *arguments)
            link.ends = ends
            return link

        def lossy(link, data):
            ends = getattr(link, "ends", None)
            # Only a sum's chunks are this large, so the link passes every trial.
            if ends and len(data) > 100_000 and self.resets(*ends):
                self.fired[ends] += 1
                with suppress(OSError):  # The peer may have closed it first.
                    link.socket.shutdown(socket.SHUT_RDWR)
            return send_some(link, data)

        monkeypatch.setattr(DataPort, "dial", diverted)
        monkeypatch.setattr(Link, "send_some", lossy)

    def close(self):
        self._closed_port.close()
