"""PyTorch's TCPStore on libuv, with its own barrier of one round trip. It has no membership."""

import os
import socket
from datetime import timedelta
from importlib import import_module

from benchmarks.sockets import port_of
from benchmarks.systems import PATIENCE, Barrier, alive

# Its client would ask a name server about ::ffff:127.0.0.1, for a line of its log.
os.environ["RES_OPTIONS"] = "attempts:0"
_TCPStore = import_module("torch.distributed").TCPStore
_TIMEOUT = timedelta(seconds=PATIENCE)


def serve(tasks: int) -> str:
    # Left to itself, it would listen on every interface.
    listener = socket.create_server(("127.0.0.1", 0), backlog=tasks)
    host, port = listener.getsockname()
    alive.append(_TCPStore(host, port, is_master=True, master_listen_fd=listener.detach()))
    return f"{host}:{port}"


def join(address: str, task: int, tasks: int) -> Barrier:
    store = _TCPStore("127.0.0.1", port_of(address), timeout=_TIMEOUT)
    return lambda use: store.barrier(str(use), tasks)
