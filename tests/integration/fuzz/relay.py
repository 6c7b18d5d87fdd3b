"""The server's inputs, behind a relay. The bystander shares its stream up with all of them."""

import asyncio
from functools import partial
from types import SimpleNamespace
from unittest import mock

from coordsvc.background import Background
from coordsvc.relay import downstream, trunk
from coordsvc.relay.uplink import DEFAULT_TIMEOUTS
from coordsvc.server.budget import Budget
from coordsvc_proto.messages import Relayed
from coordsvc_proto.net.credentials import NO_CREDENTIALS
from tests.integration.fuzz import in_process
from tests.integration.fuzz.server import play_bytes, play_frames, sometimes_tight


def relay_bytes(data):
    return in_process.run(partial(_behind_a_relay, partial(play_bytes, data)))


def relay_frames(data):
    with sometimes_tight(data):
        return in_process.run(partial(_behind_a_relay, partial(play_frames, data)))


async def _behind_a_relay(play, above):
    channel = _Channel(above)
    clock = SimpleNamespace(monotonic=asyncio.get_running_loop().time)
    with mock.patch.object(trunk, "time", clock), mock.patch.object(downstream, "time", clock):
        channel.connect()
        try:
            heard = await play(channel)
            await channel.check()
        finally:
            await channel.disconnect()
    return heard


class _Channel:
    """To the relay's real trunk and downstreams, with no port and no reconnecting."""

    relayed = Relayed("127.0.0.1", False, DEFAULT_TIMEOUTS.heartbeat_timeout)
    """What it must add to each Welcome."""

    def __init__(self, above):
        self.pass_time = above.pass_time
        self._above = above
        self._budget = Budget()
        self._calls = []

    def connect(self):
        self._trunk = trunk.Trunk(self._above, NO_CREDENTIALS, DEFAULT_TIMEOUTS, "127.0.0.1")
        self._background = Background()
        self._carrying = self._background.start(self._trunk.run())

    async def disconnect(self):
        await self._background.stop()
        await asyncio.gather(*[call.handling for call in self._calls])

    async def restart(self):
        await self.check()
        await self.disconnect()
        await self._above.restart()
        self.connect()

    async def check(self):
        """Once every stream below has been cut."""
        assert not self._carrying.done(), f"the shared stream ended: {self._carrying.result()}"
        await self._trunk.fence()
        board = self._trunk.switchboard
        kept = (board._routes, board._fences, board._batching._jobs, board._batching._tasks)
        assert not any(kept), f"the relay has kept {kept}"

    def unary_unary(self, path):
        return partial(self._trunk.ask, path.rpartition("/")[2], timeout=None)

    def stream_stream(self, path):
        def start():
            self._calls.append(in_process.Call(self._session))
            return self._calls[-1]

        return start

    async def _session(self, batches, context):
        line = downstream.Downstream(self._trunk, context, self._budget)
        try:
            async with self._trunk.in_use():
                status = await line.serve(batches)
        except trunk.Unreachable as unreachable:
            status = unreachable.args
        if status is not None:
            await context.abort(*status)
