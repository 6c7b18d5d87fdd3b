"""Frames that are nearly right. Random ones alone would seldom get a job as far as a round."""

from collections import defaultdict
from dataclasses import dataclass, field

from coordsvc_proto import coordinator_pb2 as pb
from coordsvc_proto import messages
from tests.integration.fuzz.choices import Choices
from tests.integration.fuzz.fields import at_each_edge, fill, fill_field

_REQUESTS = [each.name for each in pb.Call.DESCRIPTOR.oneofs_by_name["request"].fields]
_REQUESTS = (
    ["begin_loop"] * 10
    + ["barrier", "side_barrier", "setup_barrier"] * 4
    + [each for each in _REQUESTS if each != "abort"] * 2
    + ["abort"]
)


@dataclass(eq=False)
class Client:
    """What a client remembers of its session."""

    job: str
    task_id: int | None
    size: int
    stream: int
    slot: int = 0
    group_size: int = 1
    nonce: int = 0
    attempt: int = 0
    uid: str = ""
    connected: bool = False
    round: int = 0
    last_call: int = 0
    unanswered: dict = field(default_factory=dict)
    answered: list = field(default_factory=list)

    def hear(self, call_id, body):
        if isinstance(body, messages.Welcome):
            self.uid, self.connected = body.job_uid, True
        elif isinstance(body, messages.Goodbye):
            self.uid, self.connected = "", False
        elif isinstance(body, messages.RoundStarted):
            self.round = body.number
        if self.unanswered.pop(call_id, None) is not None:
            self.answered.append(call_id)

    def hello(self, choices, slot):
        """A reconnect, with its calls sent again, or a new incarnation."""
        if not self.uid or choices.one_in(3):
            self.nonce, self.uid, self.round, self.unanswered = slot, "", 0, {}
        self.slot, self.connected = slot, False
        self.attempt += 1
        frame = pb.ClientFrame(slot=slot)
        hello = frame.hello
        hello.job, hello.job_uid, hello.launch_id = self.job, self.uid, "a"
        hello.nonce, hello.attempt = self.nonce.to_bytes(16), self.attempt
        hello.open_calls.extend(self.unanswered)
        if self.task_id is not None:
            hello.task_id, hello.num_tasks, hello.max_tasks = self.task_id, self.size, 3
        if self.group_size > 1:
            hello.group_size, hello.max_tasks = self.group_size, 2 * self.group_size
        _spoil(hello, hello.DESCRIPTOR.fields, choices)
        again = [pb.ClientFrame(slot=slot, call=each) for each in self.unanswered.values()]
        return [frame, *again]

    def call(self, choices, request):
        self.last_call += 1
        call = pb.Call(id=self.last_call)
        call.MergeFrom(request)
        body = getattr(call, call.WhichOneof("request"))
        if hasattr(body, "round") and body.round == 0:
            body.round = self.round
        if hasattr(body, "call_id") and body.call_id == 0:
            body.call_id = next(iter(self.unanswered), 0)
        if not choices.one_in(4):
            call.acks.extend(self.answered)
            self.answered.clear()
        _spoil(call, [each for each in call.DESCRIPTOR.fields if not each.message_type], choices)
        self.unanswered[call.id] = call
        if call.barrier.HasField("begin_loop") and call.id < 2**64 - 1 and not choices.one_in(8):
            self.last_call += 1  # Otherwise its next call takes the id of that begin_loop.
            self.unanswered[call.id + 1] = pb.Call(id=call.id + 1, begin_loop=body.begin_loop)
        return pb.ClientFrame(slot=self.slot, call=call)


def request(choices):
    """A call that has only its request, to be made by one client or by several alike."""
    call = pb.Call()
    fill(getattr(call, choices.pick(_REQUESTS)), choices)
    if call.HasField("leave") and not choices.one_in(8):
        call.leave.reason = choices.pick([1, 1, 2, 3])
    return call


def edge_batches():
    """For a job in its first round: both members make one extreme call, and then begin a round."""
    plain = Choices(b"")
    for name, usual in _usual_requests(plain):
        for body in at_each_edge(usual):
            members = [Client("a", id_, 2, 0, id_, round=1, last_call=1) for id_ in (0, 1)]
            calls = (pb.Call(**{name: body}), pb.Call(begin_loop={}))
            yield batches((0, each.call(plain, call)) for call in calls for each in members)[0]


def _usual_requests(plain):
    for name in dict.fromkeys(_REQUESTS):
        usual = getattr(pb.Call(), name)
        fill(usual, plain)
        if name == "leave":
            usual.reason = pb.LEAVE_REASON_FAILED
        yield name, usual
    yield "barrier", pb.Barrier(name="a", votes_no=True, begin_loop={"step": 1})


def batches(frames):
    """Serializes pairs of a stream's number and a frame, as one batch for each stream."""
    by_stream = defaultdict(pb.ClientBatch)
    for stream, frame in frames:
        by_stream[stream].frames.append(frame)
    return {
        stream: each.SerializeToString(deterministic=True) for stream, each in by_stream.items()
    }


def _spoil(message, fields, choices):
    if choices.one_in(8):
        fill_field(message, choices.pick(fields), choices)
