"""A stream to the server, which checks everything that it hears."""

import asyncio
from contextlib import suppress

import grpc
from google.protobuf.message import DecodeError

from coordsvc_proto import coordinator_pb2 as pb
from coordsvc_proto import messages, wire

PATIENCE = 60
# A call on a slot that has had no Hello is refused at once, so its answer marks a place in the
# stream. The number is one that no input is given, and an input that finds it is not sent.
_MARK_SLOT = 0x7A5C3E19
_MARK = pb.ClientBatch(frames=[{"slot": _MARK_SLOT, "call": {"id": 1, "drop_out": {}}}])


class Stream:
    def __init__(self, channel, hear):
        """`hear(slot, call_id, body)` gets each answer."""
        self._call = channel.stream_stream(f"/{wire.SERVICE}/Session")()
        self._hear = hear
        self._asked = set()
        self._marks = asyncio.Queue()
        self._reading = asyncio.create_task(self._read())

    @property
    def ended(self):
        return self._reading.done()

    async def send(self, batch):
        """Returns once it has been handled. Only bytes that are no batch may end the stream."""
        try:
            frames = pb.ClientBatch.FromString(batch).frames
        except DecodeError:
            with suppress(grpc.aio.AioRpcError):  # The refusal may overtake the write's end.
                await self._call.write(batch)
            assert await self._end() == grpc.StatusCode.INVALID_ARGUMENT
            return
        if any(each.slot == _MARK_SLOT for each in frames):
            return
        self._asked |= {(each.slot, id_) for each in frames for id_ in (0, each.call.id)}
        for each in frames:  # A call of an earlier stream is answered on the one that resumes it.
            self._asked |= {(each.slot, id_) for id_ in each.hello.open_calls}
            if each.call.barrier.HasField("begin_loop"):
                self._asked.add((each.slot, each.call.id + 1))
        await self._call.write(batch)
        await asyncio.sleep(0)  # Right behind it, the mark would keep it from sharing an event.
        await self._call.write(_MARK.SerializeToString())
        async with asyncio.timeout(PATIENCE):
            assert await self._marks.get(), f"a batch ended the stream: {await self._reading}"

    async def finish(self):
        await self._call.done_writing()
        assert await self._end() == grpc.StatusCode.OK

    async def cut(self):
        self._call.cancel()
        with suppress(asyncio.CancelledError):
            await self._reading

    async def _end(self):
        async with asyncio.timeout(PATIENCE):
            return await self._reading

    async def _read(self):
        try:
            while (batch := await self._call.read()) is not grpc.aio.EOF:
                for raw in wire.server_frames(batch):
                    self._check(wire.decode(messages.ServerFrame, raw))
            return grpc.StatusCode.OK
        except grpc.aio.AioRpcError as error:
            return error.code()
        finally:
            self._marks.put_nowait(False)

    def _check(self, frame):
        error = frame.body.error if isinstance(frame.body, messages.Goodbye) else frame.body
        if isinstance(error, messages.Error):
            assert error.code, f"an error has no code: {error}"
            assert error.message, f"an error has no message: {error}"
        for slot, call_id in zip(frame.slots, frame.call_ids, strict=True):
            if slot == _MARK_SLOT:
                self._marks.put_nowait(True)
            else:
                assert (slot, call_id) in self._asked, f"nobody here asked for {frame}"
                self._hear(slot, call_id, frame.body)
