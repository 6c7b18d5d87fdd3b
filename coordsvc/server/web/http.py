"""A read-only HTTP server on the coordinator's own event loop: one GET a connection."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NamedTuple

import h11

from coordsvc.server.access.guard import Access
from coordsvc_proto import limits
from coordsvc_proto.net.address import Address

_PATIENCE = 10.0


class Response(NamedTuple):
    status: int
    body: bytes
    content_type: str = "text/plain; charset=utf-8"


# Should any text ever get into a page as markup, it can neither run nor load anything.
_HEADERS = [
    ("Content-Security-Policy", "default-src 'self'; frame-ancestors 'none'; form-action 'none'"),
    ("X-Content-Type-Options", "nosniff"),
    ("Cache-Control", "no-store"),
    ("Allow", "GET, HEAD"),
    ("Connection", "close"),
]


class HttpServer:
    def __init__(self, respond: Callable[[str], Awaitable[Response]], access: Access) -> None:
        """`respond` is given a request's path and query."""
        self._respond = respond
        self._access = access
        self._listeners: list[asyncio.Server] = []
        self._open: dict[asyncio.StreamWriter, asyncio.Task[object] | None] = {}

    async def start(self, addresses: list[Address]) -> int:
        """Returns the port, which they share."""
        port, tls = addresses[0].port, self._access.ssl_context()
        for host, _ in addresses:
            self._listeners.append(await asyncio.start_server(self._converse, host, port, ssl=tls))
            port = self._listeners[-1].sockets[0].getsockname()[1]
        return port

    async def stop(self) -> None:
        for listener in self._listeners:
            listener.close()
        for writer in self._open:
            writer.transport.abort()
        await asyncio.gather(*filter(None, self._open.values()))

    async def _converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(self._open) >= limits.MAX_HTTP_CONNECTIONS:
            # The oldest goes, or idle connections could keep every scrape out.
            oldest = next(iter(self._open))
            oldest.transport.abort()
            del self._open[oldest]
        self._open[writer] = asyncio.current_task()
        try:
            with suppress(OSError):  # TimeoutError is one.
                async with asyncio.timeout(_PATIENCE):
                    answer = await self._answer(reader)
                    if not writer.is_closing():
                        writer.write(answer)
                        writer.close()
                        await writer.wait_closed()
        finally:
            self._open.pop(writer, None)
            writer.transport.abort()

    async def _answer(self, reader: asyncio.StreamReader) -> bytes:
        connection = h11.Connection(h11.SERVER, limits.MAX_HTTP_REQUEST_BYTES)
        method = b"GET"
        try:
            while (request := connection.next_event()) is h11.NEED_DATA:
                connection.receive_data(await reader.read(4096))
            if not isinstance(request, h11.Request):
                return b""
            method = request.method
            if not self._access.admits(dict(request.headers).get(b"authorization", b"")):
                response = Response(401, b"give the token as Bearer, or as the password\n")
            elif method in (b"GET", b"HEAD"):
                response = await self._respond(request.target.decode("latin-1"))
            else:
                response = Response(405, b"this port is read-only; use GET\n")
        except h11.RemoteProtocolError as error:
            advice = b"this port takes short HTTP/1.1 requests; workers use the one of --listen\n"
            response = Response(error.error_status_hint, advice)
        headers = [
            ("Content-Type", response.content_type),
            ("Content-Length", str(len(response.body))),
            *_HEADERS,
            *[("WWW-Authenticate", 'Basic realm="coordsvc"')] * (response.status == 401),
        ]
        head = connection.send(h11.Response(status_code=response.status, headers=headers))
        return head if method == b"HEAD" else head + response.body
