"""Connects to a Ray cluster. Ray is an extra, so nothing imports it before this does."""

import logging
import math
import signal
import socket
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from coordsvc.launch.process import StartError
from coordsvc_proto.checks import Invalid
from coordsvc_proto.net.address import Address, parse_address

if TYPE_CHECKING:
    from coordsvc.launch.ray.site import RaySite

_RAY_PORT = 6379
_KNOCK_TIMEOUT = 10.0
_REMEDY = "give the address that `ray start --head` printed, and run this on a node of the cluster"

# A process has one connection. If we made it, the last of the jobs that use it closes it.
_sharers: set[object] = set()
_sharing = threading.Lock()


def parse_resources(text: str) -> dict[str, float]:
    resources: dict[str, float] = {}
    for entry in text.split(","):
        name, _, number = (each.strip() for each in entry.rpartition("="))
        name = {"cpu": "CPU", "gpu": "GPU", "memory": "memory"}.get(name.lower(), name)
        try:
            amount = float(number)
        except ValueError:
            amount = math.nan
        if not name or name in resources or not 0 <= amount < math.inf:
            raise Invalid(
                f"--ray-resources has the entry {entry.strip()!r}; "
                "give each resource once, with its amount, as in CPU=4,GPU=1"
            )
        resources[name] = amount
    return resources


@contextmanager
def ray_cluster(address: str, resources: Mapping[str, float]) -> Iterator["RaySite"]:
    """A process that is connected to Ray already keeps that connection."""
    if "://" in address:
        raise Invalid(f"--ray {address} is Ray's client or dashboard port; {_REMEDY}")
    head = None
    if address.strip() != "auto":
        head = parse_address(address, "--ray", default_port=_RAY_PORT)
    try:
        import ray
    except ImportError:
        raise StartError('--ray needs Ray; install the ray extra: pip install ".[ray]"') from None
    from coordsvc.launch.ray.site import RaySite

    with ExitStack() as stack:
        with _sharing:
            if (must_join := not ray.is_initialized()) or _sharers:
                _sharers.add(stack)
                stack.callback(_leave, stack)
            if must_join:
                if threading.current_thread() is threading.main_thread():
                    # Ray installs a handler of its own, and leaves it there.
                    handler = signal.getsignal(signal.SIGTERM)
                    stack.callback(signal.signal, signal.SIGTERM, handler or signal.SIG_DFL)
                _join(address, head)
        yield RaySite(resources)


def _join(address: str, head: Address | None) -> None:
    import ray

    try:
        if head is not None:  # Ray itself would go on trying for minutes.
            socket.create_connection(head, _KNOCK_TIMEOUT).close()
        ray.init(str(head or "auto"), logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        # Ray's advice is its own --address flag, and ours of that name means the coordinator.
        cause = "no Ray runs on this machine" if "`--address`" in str(error) else error
        raise StartError(f"cannot join Ray at {address}: {cause}; {_REMEDY}") from None


def _leave(sharer: object) -> None:
    import ray

    with _sharing:
        _sharers.remove(sharer)
        if not _sharers:
            ray.shutdown()
