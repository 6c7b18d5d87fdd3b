"""torchft's Lighthouse: asked directly for a barrier, and through a manager for a whole step."""

import os
from datetime import timedelta
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from typing import Any

from benchmarks.processes import ANY_PORT, require
from benchmarks.sockets import port_of
from benchmarks.systems import PATIENCE, Barrier, Census, alive

_TIMEOUT = timedelta(seconds=PATIENCE)
_MANAGERS_DEFAULT_INTERVAL = 0.1
_COMMANDS_DEFAULT_JOIN_TIMEOUT_MS = 60_000
_BEATS_A_TIMEOUT = 5


def _load_extension() -> Any:
    """By itself, since the package would bring all of PyTorch into the server's memory."""
    os.environ["RUST_LOG"] = "error"  # It would log every request, and every quorum in full.
    package = find_spec("torchft")
    spec = package and PathFinder.find_spec("_torchft", package.submodule_search_locations)
    if spec is None:
        raise ModuleNotFoundError("No module named 'torchft'")
    return module_from_spec(spec)


_torchft = _load_extension()


def serve(tasks: int) -> str:
    """Nobody can time out, so it is spared the heartbeats and the ticks of a real job."""
    return _serve(tasks, heartbeat_timeout_ms=PATIENCE * 1000, quorum_tick_ms=PATIENCE * 1000)


def serve_survivors(tasks: int, heartbeat: float | None) -> str:
    if heartbeat is None:
        return _serve(tasks - 1)
    tick = max(1, round(_interval(heartbeat) * 1000))
    return _serve(tasks - 1, heartbeat_timeout_ms=round(heartbeat * 1000), quorum_tick_ms=tick)


def serve_at(address: str, min_replicas: int) -> str:
    """At its defaults."""
    return _serve(min_replicas, address)


def join(address: str, task: int, tasks: int) -> Barrier:
    client, name = _connect(address), str(task)
    return lambda _: client.quorum(name, _TIMEOUT)


def join_rounds(address: str, task: int, tasks: int) -> Barrier:
    """The calls that `torchft.Manager` makes in `start_quorum` and `should_commit`."""
    os.environ["TOKIO_WORKER_THREADS"] = "1"
    client = _torchft.ManagerClient(_start_manager(address, task, PATIENCE / 2).address(), _TIMEOUT)

    def step(number: int) -> None:
        quorum = client._quorum(
            group_rank=0,
            step=number,
            checkpoint_metadata="",
            shrink_only=False,
            init_sync=False,
            commit_failures=0,
            timeout=_TIMEOUT,
        )
        require(quorum.replica_world_size == tasks, "a quorum lacked a task")
        require(client.should_commit(0, number, True, _TIMEOUT), "a step was not committed")

    return step


def join_survivor(address: str, task: int, tasks: int, heartbeat: float | None) -> Census:
    client, name = _connect(address), str(task)
    # A manager beats from Rust, as it does in a real job, and so never waits for the GIL.
    _start_manager(address, task, _interval(heartbeat))
    return lambda: len(client.quorum(name, _TIMEOUT).participants)


def _start_manager(address: str, task: int, heartbeat_interval: float) -> Any:
    manager = _torchft.ManagerServer(
        replica_id=str(task),
        lighthouse_addr=f"http://{address}",
        hostname="127.0.0.1",
        bind=ANY_PORT,
        store_addr="",
        world_size=1,
        heartbeat_interval=timedelta(seconds=heartbeat_interval),
        connect_timeout=_TIMEOUT,
        quorum_retries=0,
    )
    alive.append(manager)
    return manager


def _serve(min_replicas: int, bind: str = ANY_PORT, /, **options: int) -> str:
    server = _torchft.LighthouseServer(
        bind, min_replicas, _COMMANDS_DEFAULT_JOIN_TIMEOUT_MS, **options
    )
    alive.append(server)
    return f"{bind.rpartition(':')[0]}:{port_of(server.address())}"


def _interval(heartbeat: float | None) -> float:
    """Between two beats, and between two looks for the dead."""
    return _MANAGERS_DEFAULT_INTERVAL if heartbeat is None else heartbeat / _BEATS_A_TIMEOUT


def _connect(address: str) -> Any:
    os.environ["TOKIO_WORKER_THREADS"] = "1"  # Each client has a runtime of its own.
    return _torchft.LighthouseClient(f"http://{address}", _TIMEOUT)
