"""What JAX's client does not say about its job."""

from dataclasses import dataclass

from coordsvc_proto.net.address import Address


@dataclass(frozen=True)
class JaxSettings:
    listen: Address
    processes: int
    begin_barrier: str = "begin_loop"
    unrecoverable: bool = False
    job: str = "jax"
    min_tasks: int | None = None
    clean_exit: str | None = None
    """How the launcher, if there is one, describes an exit with status 0."""
