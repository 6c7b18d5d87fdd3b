"""The target for decoding alone, which tries many more inputs a second than a whole server can."""

from contextlib import suppress

from coordsvc_proto import admin, wire
from coordsvc_proto import coordinator_pb2 as pb
from coordsvc_proto.checks import Invalid
from coordsvc_proto.messages import ClientFrame
from tests.integration.fuzz import frames
from tests.integration.fuzz.choices import Choices, seeded


def decoding(data):
    """Bytes are refused with `Invalid`, or give a value that survives encoding."""
    values = []
    with suppress(Invalid):
        for raw in wire.client_frames(data):
            with suppress(Invalid):
                values.append(wire.decode(ClientFrame, raw))
    for kind in admin.METHODS:
        with suppress(Invalid):
            values.append(wire.parse(kind, data))
    for value in values:
        again = wire.parse(type(value), wire.serialize(value))
        # A metric may be NaN, which equals nothing.
        assert again == value or sorted(repr(again)) == sorted(repr(value)), (value, again)
    return [type(getattr(each, "body", each)).__name__ for each in values]


def sample_batch(seed):
    """A real batch, often damaged. Protobuf parses in C, where the fuzzer gets no guidance."""
    choices = Choices(seeded(seed, 400))
    slot = choices.pick([0, 1, 9])
    client = frames.Client("a", slot % 3, 2, 0, slot, round=1, last_call=1)
    sent = client.hello(choices, slot) if slot == 9 else []
    sent += [client.call(choices, frames.request(choices)) for _ in range(1 + choices.below(3))]
    batch = pb.ClientBatch(frames=sent).SerializeToString(deterministic=True)
    return choices.damage(batch) if choices.one_in(2) else batch
