"""The server's targets. Each plays its input beside a bystander job, on any `grpc.aio` channel."""

import asyncio
from collections import Counter
from contextlib import asynccontextmanager, nullcontext
from functools import partial
from unittest import mock

import grpc

from coordsvc.cli import status_text
from coordsvc.server.web import page
from coordsvc_proto import admin, limits, wire
from coordsvc_proto import coordinator_pb2 as pb
from coordsvc_proto.messages import Done
from coordsvc_proto.status import JobStatus
from tests.integration.fuzz import bystander, frames, in_process
from tests.integration.fuzz.choices import Choices
from tests.integration.fuzz.fields import fill
from tests.integration.fuzz.stream import PATIENCE, Stream

_METHODS = {each.name: each for each in pb.DESCRIPTOR.services_by_name["Coordinator"].methods}
_COMMANDS = sorted(set(_METHODS) - {"Session"})
_REPLIES = {
    each.__name__: each
    for each in (
        admin.JobList,
        admin.ExitOutcome,
        admin.CheckInReply,
        admin.Timeouts,
        JobStatus,
        Done,
    )
}
_REFUSALS = {
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.NOT_FOUND,
    grpc.StatusCode.FAILED_PRECONDITION,
}
# No input is long enough to reach the real ones. These just leave room for the bystander.
_TIGHT_LIMITS = {
    "MAX_JOBS": 3,
    "MAX_OBSERVERS": 1,
    "MAX_GATHERED_BYTES": 7,
    "MAX_JOB_METADATA_BYTES": 1,
    "MAX_KEYS": 1,
    "MAX_KEY_SPACE_BYTES": 8,
    "MAX_METRICS": 2,
    "MAX_JOB_HISTORY_VALUES": 8,
    "MAX_OPEN_WAITS": 2,
    "MAX_OPEN_CALLS": 5,
    "MAX_SIDE_BARRIERS": 1,
    "MAX_UNCLAIMED_RELEASES": 1,
    "MAX_UNCLAIMED_BYTES": 1,
    "MAX_SETUP_RECORDS": 1,
    "MAX_SETUP_BYTES": 2,
    "MAX_MISSED_TIMEOUTS": 1,
    "MAX_REPLACED_NONCES": 1,
    "MAX_UNSENT_BYTES": 100,
    "MAX_RELAY_FRAMES": 2,
    "MAX_RELAY_READS": 1,
}


def server_bytes(data):
    return in_process.run(partial(play_bytes, data))


def server_frames(data):
    with sometimes_tight(data):
        return in_process.run(partial(play_frames, data))


def sometimes_tight(data):
    tight = Choices(data[-1:]).one_in(3)
    return mock.patch.multiple(limits, **_TIGHT_LIMITS) if tight else nullcontext()


async def play_bytes(data, channel):
    """The input as it is: as a batch to a job in its first round, and as each admin request."""
    async with _playing(channel) as play:
        await play.start_job(Choices(b""))
        await play.send({0: data})
        for name in _COMMANDS:
            await play.command(name, data)
    return play.heard


async def play_frames(data, channel):
    """The input as the moves of two jobs' clients and their operator."""
    choices = Choices(data)
    async with _playing(channel) as play:
        await play.start_job(choices)
        while choices:
            await choices.pick(_MOVES)(play, choices)
    return play.heard


@asynccontextmanager
async def _playing(channel):
    play = _Play(channel)
    await play.bystander.connect()
    try:
        yield play
        await play.bystander.step()
        if hasattr(channel, "pass_time"):
            await play.bystander.time_out(channel.pass_time)
        jobs = await play.check_status()
        await play.bystander.step()
        for job in jobs:
            assert await play.ask(admin.DeleteJobRequest(job)) == Done()
    finally:
        await play.cut_all()


class _Play:
    def __init__(self, channel):
        self.bystander = bystander.Bystander(channel)
        self.heard = Counter()
        """Kinds of answer, to show how far the input got."""
        self._channel = channel
        self._streams = {}
        self._clients = []
        self._by_slot = []

    async def start_job(self, choices):
        # With groups, task 2 is in one that is never whole.
        size, group_size = choices.pick([(2, 1), (3, 1), (1, 1), (2, 1), (3, 1), (2, 2)])
        self._clients = [
            frames.Client("a", id_, size, id_ // 2, group_size=group_size) for id_ in range(3)
        ]
        self._clients += [frames.Client("a", None, size, 1), frames.Client("b", 0, 1, 0)]
        await self._connect(choices, self._clients)
        if not choices.one_in(4):
            members = self._clients[: choices.pick([2, 3, 3])]
            await self._call(choices, members, pb.Call(begin_loop={}))

    async def one_calls(self, choices):
        await self._call(choices, [choices.pick(self._clients)], frames.request(choices))

    async def many_call(self, choices):
        await self._call(choices, self._clients[: choices.pick([3, 2])], frames.request(choices))

    async def one_connects(self, choices):
        client = choices.pick(self._clients)
        client.stream = choices.below(3)
        await self._connect(choices, [client])

    async def all_connect(self, choices):
        await self._connect(choices, self._clients)

    async def detach(self, choices):
        client = choices.pick(self._clients)
        frame = pb.ClientFrame(slot=client.slot, detach=choices.pick([{}, {}, None]))
        await self.send(frames.batches([(client.stream, frame)]))

    async def send_damaged(self, choices):
        client = choices.pick(self._clients)
        frame = client.call(choices, frames.request(choices))
        await self.send(
            {client.stream: wire.batch_entry(choices.damage(frame.SerializeToString()))}
        )

    async def close_stream(self, choices):
        if (stream := self._streams.pop(choices.below(3), None)) is not None:
            await (stream.cut() if choices.one_in(2) else stream.finish())

    async def operate(self, choices):
        name = choices.pick([*_COMMANDS, "ExcludeTask", "ReportExit"])
        request = getattr(pb, _METHODS[name].input_type.name)()
        fill(request, choices)
        data = request.SerializeToString()
        await self.command(name, choices.damage(data) if choices.one_in(8) else data)

    async def wait(self, choices):
        seconds = choices.pick([0.6, 0.6, 1.5, 1.5, 4, 31, 60])
        if hasattr(self._channel, "pass_time"):
            await self._channel.pass_time(seconds)

    async def restart(self, choices):
        """Whatever an input has had stored must load again."""
        if hasattr(self._channel, "restart"):
            await self.cut_all()
            await self._channel.restart()
            await self.bystander.connect()
            if not choices.one_in(4):
                await self.all_connect(choices)

    async def look(self, choices):
        await (self.bystander.step() if choices.one_in(2) else self.check_status())

    async def send(self, batches):
        """All at once, so that the arrivals of several streams may share an event."""
        await asyncio.gather(*map(self._send_one, batches, batches.values()))

    async def command(self, name, data):
        if bystander.JOB.encode() not in data:
            try:
                await self._command(name, data)
            except grpc.aio.AioRpcError as error:
                if error.code() not in _REFUSALS:
                    raise
                self.heard[error.code().name] += 1

    async def ask(self, command):
        return await self._command(admin.METHODS[type(command)], wire.serialize(command))

    async def check_status(self):
        """Returns the names of the jobs."""
        jobs = (await self.ask(admin.ListJobsRequest())).jobs
        statuses = [await self.ask(admin.GetJobRequest(each.name)) for each in jobs]
        for view in (status_text, page):
            shown = view.list_jobs(jobs) + "".join(map(view.describe_job, statuses))
            assert "\x1b[2J" not in shown, "a client's text reaches the terminal as it is"
        [ours] = [each for each in statuses if each.name == bystander.JOB]
        assert (ours.state, ours.synced) == ("running", 2), ours
        return [each.name for each in jobs]

    async def cut_all(self):
        while self._streams:
            await self._streams.popitem()[1].cut()
        await self.bystander.stream.cut()

    async def _send_one(self, number, batch):
        if bystander.JOB.encode() in batch:
            return  # Whoever names a job may join it.
        if number not in self._streams:
            self._streams[number] = Stream(self._channel, self._hear)
        await self._streams[number].send(batch)
        if self._streams[number].ended:
            del self._streams[number]

    async def _command(self, name, data):
        async with asyncio.timeout(PATIENCE):
            reply = await self._channel.unary_unary(f"/{wire.SERVICE}/{name}")(data)
        return wire.parse(_REPLIES[_METHODS[name].output_type.name], reply)

    async def _connect(self, choices, clients):
        sent = []
        for client in clients:
            slot = (
                choices.below(len(self._by_slot) + 1) if choices.one_in(16) else len(self._by_slot)
            )
            sent += [(client.stream, each) for each in client.hello(choices, slot)]
            self._by_slot.append(client)
        await self.send(frames.batches(sent))

    async def _call(self, choices, clients, request):
        away = [each for each in clients if not (each.connected and each.stream in self._streams)]
        if away and not choices.one_in(4):
            await self._connect(choices, away)
        await self.send(
            frames.batches([(each.stream, each.call(choices, request)) for each in clients])
        )

    def _hear(self, slot, call_id, body):
        self.heard[body.code.name if hasattr(body, "code") else type(body).__name__] += 1
        if slot < len(self._by_slot) and self._by_slot[slot].slot == slot:
            self._by_slot[slot].hear(call_id, body)


_MOVES = [
    *[_Play.one_calls] * 10,
    *[_Play.many_call] * 8,
    *[_Play.wait] * 3,
    *[_Play.one_connects, _Play.all_connect] * 2,
    _Play.operate,
    _Play.detach,
    _Play.send_damaged,
    _Play.close_stream,
    _Play.restart,
    _Play.look,
]
