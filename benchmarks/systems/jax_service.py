"""JAX's coordination service, through jaxlib's own client. No cluster detection is involved."""

from importlib import import_module
from typing import Any

from benchmarks.sockets import free_address
from benchmarks.systems import PATIENCE, Barrier, Census, alive

_jax = import_module("jaxlib._jax")


def serve(tasks: int) -> str:
    return _serve(tasks)


def serve_survivors(tasks: int, heartbeat: float | None) -> str:
    return _serve(tasks, heartbeat_timeout=_whole(heartbeat), recoverable=True)


def join(address: str, task: int, tasks: int) -> Barrier:
    client = _connect(address, task, None)
    return lambda _: client.wait_at_barrier("end_loop", PATIENCE * 1000)


def join_rounds(address: str, task: int, tasks: int) -> Barrier:
    client = _connect(address, task, None)

    def both(_: int) -> None:
        client.wait_at_barrier("end_loop", PATIENCE * 1000)
        client.wait_at_barrier("begin_loop", PATIENCE * 1000)

    return both


def join_survivor(address: str, task: int, tasks: int, heartbeat: float | None) -> Census:
    client = _connect(address, task, heartbeat)
    return lambda: len(client.get_live_nodes(range(tasks)))


def _serve(tasks: int, **options: object) -> str:
    address = free_address()
    alive.append(_jax.get_distributed_runtime_service(address, tasks, **options))
    return address


def _connect(address: str, task: int, heartbeat: float | None) -> Any:
    # gRPC would give the clients of one process a single connection, if their targets were equal.
    target = f"ipv4:{address}?task={task}"
    # jax.distributed turns compression on, which only slows messages as small as these.
    client = _jax.get_distributed_runtime_client(
        target, task, heartbeat_timeout=_whole(heartbeat), use_compression=False
    )
    client.connect()
    return client


def _whole(seconds: float | None) -> int | None:
    return None if seconds is None else int(seconds)
