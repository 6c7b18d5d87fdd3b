"""Reads the `backend` of `distributed`: which library carries collectives on which devices."""

from typing import Any

from coordsvc_client import InvalidRequest

_DEVICE_OF = {"gloo": "cpu", "mpi": "cpu", "nccl": "cuda"}
_VALID = [*_DEVICE_OF, *(f"{device}:{library}" for library, device in _DEVICE_OF.items())]


def backend_options(backend: Any) -> dict[str, str]:
    """JAX's options that match it."""
    if backend is None:
        return {}
    if not isinstance(backend, str):
        raise InvalidRequest(
            f"backend must be a str such as 'gloo' or 'cpu:gloo,cuda:nccl', not {backend!r:.60}"
        )
    chosen: dict[str, str] = {}
    for text in backend.split(","):
        entry = ":".join(word.strip() for word in text.lower().split(":"))
        if entry not in _VALID:
            raise InvalidRequest(
                f"backend has the unknown entry {text.strip()!r:.60}; "
                f"choose from {', '.join(_VALID)}"
            )
        library = entry.rpartition(":")[2]
        device = _DEVICE_OF[library]
        if chosen.setdefault(device, library) != library:
            raise InvalidRequest(
                f"backend gives {device} both {chosen[device]} and {library}; keep one of them"
            )
    # On CUDA, JAX has only NCCL, and so no option.
    return {"jax_cpu_collectives_implementation": chosen["cpu"]} if "cpu" in chosen else {}
