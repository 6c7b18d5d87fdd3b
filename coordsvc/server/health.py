"""gRPC's health service. Older releases of the library's lose all watchers when one leaves."""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Any

import grpc
from grpc_health.v1 import health_pb2

from coordsvc.server.streams import Context
from coordsvc_proto import wire
from coordsvc_proto.net.channel import HEALTH

_KNOWN = ("", wire.SERVICE)
_Response = health_pb2.HealthCheckResponse


class Health:
    def __init__(self) -> None:
        self._status = _Response.NOT_SERVING
        self._changed = asyncio.Event()

    @property
    def open_methods(self) -> dict[str, Any]:
        """For callers with no token. Their request is not read, so they can hold nothing open."""

        async def check(_: object, context: Context) -> bytes:
            answer: bytes = _Response(status=self._status).SerializeToString()
            return answer

        return {f"/{HEALTH}/Check": grpc.stream_unary_rpc_method_handler(check)}

    def add_to(self, server: grpc.aio.Server, on_watch: Callable[[str], None]) -> None:
        """`on_watch` gets the peer of each watcher."""
        self._on_watch = on_watch
        coding = (health_pb2.HealthCheckRequest.FromString, _Response.SerializeToString)
        methods: dict[str, Any] = {
            "Check": grpc.unary_unary_rpc_method_handler(self._check, *coding),
            "Watch": grpc.unary_stream_rpc_method_handler(self._watch, *coding),
        }
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(HEALTH, methods)])

    def set(self, serving: bool) -> None:
        self._status = _Response.SERVING if serving else _Response.NOT_SERVING
        self._changed.set()
        self._changed = asyncio.Event()

    async def _check(self, request: Any, context: Context) -> Any:
        if request.service not in _KNOWN:
            await context.abort(grpc.StatusCode.NOT_FOUND, f"the service here is {wire.SERVICE}")
        return _Response(status=self._status)

    async def _watch(self, request: Any, context: Context) -> AsyncIterator[Any]:
        self._on_watch(context.peer())
        told = None
        while True:
            status = self._status if request.service in _KNOWN else _Response.SERVICE_UNKNOWN
            if status == told:
                await self._changed.wait()
            else:
                yield _Response(status=(told := status))
