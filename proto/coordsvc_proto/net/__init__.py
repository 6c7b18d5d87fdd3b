"""Reaching a coordinator over gRPC. The client, the relay and the commands share it."""
