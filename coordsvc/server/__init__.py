"""The coordinator as a gRPC server."""

from coordsvc.server.addresses import ListenError
from coordsvc.server.server import Server, run_event_loop

__all__ = ["ListenError", "Server", "run_event_loop"]
