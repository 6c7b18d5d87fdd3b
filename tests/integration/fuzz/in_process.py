"""The real server with gRPC's transport taken out, on a clock that jumps over idle time."""

import asyncio
import logging
import selectors
from contextlib import AsyncExitStack
from types import SimpleNamespace
from unittest import mock

import grpc

from coordsvc.core import Timing
from coordsvc.server import Server
from coordsvc.store import MemoryStore
from coordsvc_proto.net.address import Address

_TIMING = Timing(reconnect_grace=1, join_timeout=2, recovery_grace=5, job_ttl=50)


def run(play):
    """Awaits `play(channel)`. Raises whatever the server raises, or logs as an error."""
    errors = _Errors()
    log = logging.getLogger("coordsvc")
    with (
        mock.patch.object(log, "handlers", [errors]),
        mock.patch.object(log, "propagate", False),
        asyncio.Runner(loop_factory=_VirtualLoop) as runner,
    ):
        runner.get_loop().set_exception_handler(lambda _, context: errors.seen.append(context))
        result = runner.run(_serve(play))
    assert not errors.seen, errors.seen
    return result


async def _serve(play):
    channel = _Channel()
    with mock.patch.object(grpc.aio, "server", side_effect=lambda *_, **__: _Transport(channel)):
        await channel.restart()
        async with channel.running:
            return await play(channel)


class _Errors(logging.Handler):
    def __init__(self):
        super().__init__(logging.ERROR)
        self.seen = []

    def emit(self, record):
        self.seen.append(self.format(record))


class _VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._clock = _Clock()
        super().__init__(self._clock)

    def time(self):
        return self._clock.now


class _Clock(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "everything waits, and no timer is set"
        self.now += timeout
        return []


class _Transport:
    """What the server takes for `grpc.aio.Server`."""

    def __init__(self, channel):
        self._channel = channel
        channel.services = []

    def add_generic_rpc_handlers(self, handlers):
        self._channel.services += handlers

    def add_registered_method_handlers(self, service, handlers):
        pass

    def add_insecure_port(self, address):
        return 1

    async def start(self):
        pass

    async def stop(self, grace):
        for call in self._channel.calls:
            call.cancel()
        await asyncio.gather(*[call.handling for call in self._channel.calls])


class _Channel:
    """What a client takes for `grpc.aio.Channel`, and it can also pass time and restart."""

    def __init__(self):
        self.running = AsyncExitStack()
        self.services, self.calls = [], []
        self._store = MemoryStore()

    async def restart(self):
        await self.running.aclose()
        server = Server(Address("127.0.0.1", 0), _TIMING, store=self._store)
        await self.running.enter_async_context(server)

    async def pass_time(self, seconds):
        await asyncio.sleep(seconds)

    def unary_unary(self, path):
        return lambda request, **_: self._handler(path).unary_unary(request, _Context(None))

    def stream_stream(self, path):
        def start(**_):
            self.calls.append(Call(self._handler(path).stream_stream))
            return self.calls[-1]

        return start

    def _handler(self, path):
        details = SimpleNamespace(method=path, invocation_metadata=())
        return next(filter(None, (each.service(details) for each in self.services)))


class _Context:
    def __init__(self, write):
        self.write = write

    def peer(self):
        return "ipv4:127.0.0.1:1"

    async def abort(self, code, details="", trailing_metadata=()):
        # gRPC's clients refuse larger headers, and a byte takes up to three there.
        assert 3 * len(details.encode()) < 8192
        raise grpc.aio.AioRpcError(code, grpc.aio.Metadata(), grpc.aio.Metadata(), details)


class Call:
    def __init__(self, method):
        self._up, self._down = asyncio.Queue(), asyncio.Queue()
        self._work = asyncio.create_task(method(self._requests(), _Context(self._down.put)))
        self.handling = asyncio.create_task(self._await_end())

    async def write(self, batch):
        self._up.put_nowait(batch)

    async def done_writing(self):
        self._up.put_nowait(None)

    def cancel(self):
        self._work.cancel()

    async def read(self):
        if isinstance(news := await self._down.get(), BaseException):
            raise news
        return news

    async def __aiter__(self):
        while (batch := await self.read()) is not grpc.aio.EOF:
            yield batch

    async def _requests(self):
        while (batch := await self._up.get()) is not None:
            yield batch

    async def _await_end(self):
        [error] = await asyncio.gather(self._work, return_exceptions=True)
        self._down.put_nowait(error or grpc.aio.EOF)
        if isinstance(error, Exception) and not isinstance(error, grpc.aio.AioRpcError):
            raise error
