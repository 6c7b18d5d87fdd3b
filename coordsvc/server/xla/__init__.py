"""JAX's own coordination protocol, translated into the core's calls."""

from coordsvc.server.xla.service import JaxService
from coordsvc.server.xla.settings import JaxSettings

__all__ = ["JaxService", "JaxSettings"]
