"""A healthy job of two tasks, which uses the same names as the fuzzed ones and must not notice."""

from coordsvc_proto import messages as m
from coordsvc_proto import wire
from tests.integration.fuzz.stream import Stream

JOB = "bystander"


class Bystander:
    """Between its steps, task 0 waits at a barrier and task 1 has yet to arrive."""

    def __init__(self, channel):
        self._channel = channel
        self._heard = []
        self._uid = ""
        self._attempt = self._round = self._last_call = 0
        self._waiting = None

    async def connect(self):
        """At first, and again after the server's restart."""
        self._attempt += 1
        self.stream = Stream(self._channel, lambda *news: self._heard.append(news))
        open_calls = (self._waiting.id,) if self._waiting else ()
        hello = (bytes(16), self._attempt, self._uid, open_calls)
        welcomes = await self._send(*[(id_, m.Hello(JOB, id_, *hello, 2)) for id_ in (0, 1)])
        self._uid = self._uid or welcomes[0].job_uid
        relayed = getattr(self._channel, "relayed", None)
        assert welcomes == [m.Welcome(self._uid, 1, relayed=relayed)] * 2, welcomes
        if self._waiting:
            assert await self._send((0, self._waiting)) == []
        else:
            await self._begin_round()

    async def step(self):
        answers = await self._send((1, self._call(m.Barrier(self._round, "a", payload=b"one"))))
        assert [getattr(each, "payloads", each) for each in answers] == [
            {0: b"zero", 1: b"one"}
        ] * 2, f"the bystander heard {answers}"
        await self._begin_round()

    async def time_out(self, pass_time):
        """All jobs' timers share one queue, which a bad deadline could block."""
        assert await self._send((1, self._call(m.GetKey("b", wait=True, timeout=3)))) == []
        await pass_time(4)
        heard, self._heard[:] = [body.code for _, _, body in self._heard], []
        assert heard == [m.ErrorCode.KEY_TIMEOUT], f"the bystander's timeout gave {heard}"

    async def _begin_round(self):
        self._round += 1
        begin = self._call(m.BeginLoop())
        count = self._call(m.IncrementKey("a"))
        *starts, counted = await self._send((0, begin), (1, begin), (1, count))
        assert [getattr(each, "number", each) for each in starts] == [self._round] * 2, starts
        assert counted == m.KeyValues({"a": b"%d" % self._round}), counted
        self._waiting = self._call(m.Barrier(self._round, "a", payload=b"zero"))
        assert await self._send((0, self._waiting)) == []

    def _call(self, request):
        self._last_call += 1
        acks = range(max(self._last_call - 5, 1), self._last_call)
        return m.Call(self._last_call, request, tuple(acks))

    async def _send(self, *frames):
        assert not self._heard, f"the bystander heard {self._heard}"
        entries = [wire.batch_entry(wire.serialize(m.ClientFrame(*each))) for each in frames]
        await self.stream.send(b"".join(entries))
        heard, self._heard[:] = [body for _, _, body in self._heard], []
        return heard
