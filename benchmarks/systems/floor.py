"""The least that a barrier can cost on grpcio: a stream a task, empty messages, and a counter."""

import asyncio
import threading
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

import grpc
from uvloop import run as run

from benchmarks.processes import ANY_PORT
from benchmarks.systems import AsyncBarrier, Barrier, alive

_SERVICE, _METHOD = "floor.Floor", "Barrier"
_OWN_CONNECTION = (("grpc.use_local_subchannel_pool", 1), ("grpc.enable_retries", 0))
_ROOM_FOR_A_CROWD = (
    ("grpc.server.max_pending_requests", 100_000),
    ("grpc.server.max_pending_requests_hard_limit", 100_000),
)


def serve(tasks: int) -> str:
    port: Future[int] = Future()
    threading.Thread(target=run, args=(_serve(tasks, port),), daemon=True).start()
    return f"127.0.0.1:{port.result()}"


async def _serve(tasks: int, port: Future[int]) -> None:
    waiting: list[asyncio.Future[None]] = []

    async def handle(_: object, context: Any) -> None:
        loop = asyncio.get_running_loop()
        while await context.read() is not grpc.aio.EOF:
            waiting.append(released := loop.create_future())
            if len(waiting) == tasks:
                for each in waiting:
                    each.set_result(None)
                waiting.clear()
            await released
            await context.write(b"!")

    methods: Any = {_METHOD: grpc.stream_stream_rpc_method_handler(handle)}
    handlers = [grpc.method_handlers_generic_handler(_SERVICE, methods)]
    server = grpc.aio.server(handlers=handlers, options=_ROOM_FOR_A_CROWD)
    bound = server.add_insecure_port(ANY_PORT)
    await server.start()
    port.set_result(bound)
    await server.wait_for_termination()


def join(address: str, task: int, tasks: int) -> Barrier:
    channel: Any = grpc.insecure_channel(f"ipv4:{address}", _OWN_CONNECTION)
    alive.append(channel)
    arrivals: SimpleQueue[bytes] = SimpleQueue()
    method = channel.stream_stream(f"/{_SERVICE}/{_METHOD}")
    releases = method(iter(arrivals.get, None), wait_for_ready=True)

    def barrier(_: int) -> None:
        arrivals.put(b"?")
        next(releases)

    return barrier


async def join_async(address: str, task: int, tasks: int) -> AsyncBarrier:
    channel: Any = grpc.aio.insecure_channel(f"ipv4:{address}", _OWN_CONNECTION)
    alive.append(channel)
    call = channel.stream_stream(f"/{_SERVICE}/{_METHOD}")(wait_for_ready=True)

    async def barrier(_: int) -> None:
        await call.write(b"?")
        await call.read()

    return barrier
