"""The coordinator as a gRPC server."""

from coordsvc.server.server import ListenError, Server, run_event_loop

__all__ = ["ListenError", "Server", "run_event_loop"]
