"""A stateless process that carries many clients to a coordinator on one stream."""

from coordsvc.relay.relay import Relay

__all__ = ["Relay"]
