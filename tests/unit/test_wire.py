import dataclasses
import random
from enum import IntEnum

import pytest
from google.protobuf.descriptor import FieldDescriptor

import coordsvc_client
from coordsvc.core import Coordinator, Disconnected, Link, Malformed, Received, Tick, Timing
from coordsvc.store import MemoryStore
from coordsvc_client._host.blocking import run_blocking
from coordsvc_proto import admin, coordinator_pb2, messages, status, wire
from coordsvc_proto.checks import Invalid
from tests.support.marks import slow

PLAIN = vars(messages) | vars(admin) | vars(status)
SCHEMA = coordinator_pb2.DESCRIPTOR


@pytest.mark.parametrize(
    "name", sorted(set(SCHEMA.message_types_by_name) - {"ClientBatch", "ServerBatch"})
)
def test_each_message_has_a_plain_twin_with_the_same_fields(name):
    def plain_name(field):
        oneof = field.containing_oneof
        return oneof.name if oneof and len(oneof.fields) > 1 else field.name

    expected = set(map(plain_name, SCHEMA.message_types_by_name[name].fields))
    assert {field.name for field in dataclasses.fields(PLAIN[name])} == expected


@pytest.mark.parametrize("name", sorted(SCHEMA.enum_types_by_name))
def test_each_enum_has_a_plain_twin_with_the_same_numbers(name):
    values = SCHEMA.enum_types_by_name[name].values
    assert issubclass(PLAIN[name], IntEnum)
    assert len(values) == len(PLAIN[name])
    assert all(value.name.endswith("_" + PLAIN[name](value.number).name) for value in values)


def test_the_client_exports_every_type_in_a_status():
    kinds = {name for name, each in vars(status).items() if dataclasses.is_dataclass(each)}
    assert kinds <= set(coordsvc_client.__all__)


def test_the_service_has_the_methods_that_the_server_serves():
    methods = SCHEMA.services_by_name["Coordinator"].methods
    assert {each.name: each.input_type.name for each in methods} == {
        "Session": "ClientBatch",
        "GetTimeouts": "GetTimeoutsRequest",
        **{name: kind.__name__ for kind, name in admin.METHODS.items()},
    }


@pytest.mark.parametrize("size", [0, 100, 127, 128, 20_000, 3_000_000])
def test_joined_entries_are_a_batch(size):
    frame = messages.ClientFrame(3, messages.Call(1, messages.SetKey("k", bytes(size))))
    batch = wire.batch_entry(wire.serialize(frame)) * 2
    assert [wire.decode(messages.ClientFrame, each) for each in wire.client_frames(batch)] == [
        frame
    ] * 2


def repeated_fields(descriptor):
    blank = getattr(coordinator_pb2, descriptor.name)()
    for field in descriptor.fields:
        value = getattr(blank, field.name)
        if hasattr(value, "__len__") and not isinstance(value, str | bytes):
            yield descriptor.name, field.name
        if field.message_type and not field.message_type.GetOptions().map_entry:
            yield from repeated_fields(field.message_type)


REQUESTS = [
    SCHEMA.message_types_by_name[each.__name__] for each in [messages.ClientFrame, *admin.METHODS]
]


@pytest.mark.parametrize(
    ("name", "field"), sorted({found for each in REQUESTS for found in repeated_fields(each)})
)
def test_every_repeated_field_of_a_request_is_refused_by_its_length_alone(name, field):
    class Endless:
        def __len__(self):
            return 10**7

        def __iter__(self):
            raise AssertionError("it was read")

    real = getattr(coordinator_pb2, name)(**({"get_status": {}} if name == "Call" else {}))

    class Message:
        def ListFields(self):
            return [(real.DESCRIPTOR.fields_by_name[field], Endless()), *real.ListFields()]

    with pytest.raises(Invalid, match=f"number of {field} .* over the limit MAX_"):
        wire.decode(PLAIN[name], Message())


def test_an_error_code_from_a_newer_release_keeps_its_message():
    data = coordinator_pb2.Error(code=99, message="news").SerializeToString()
    assert wire.parse(messages.Error, data) == messages.Error(messages.ErrorCode.UNKNOWN, "news")


@pytest.mark.parametrize("name", ["Hello", "Welcome", "JobStatus"])
def test_a_group_size_of_one_is_not_sent_and_is_what_an_earlier_release_means(name):
    fields = {"job": "a", "nonce": bytes(16)} if name == "Hello" else {}
    data = getattr(coordinator_pb2, name)(**fields).SerializeToString()
    plain = wire.parse(PLAIN[name], data)
    assert (plain.group_size, wire.serialize(plain)) == (1, data)
    grouped = dataclasses.replace(plain, group_size=4)
    assert wire.parse(PLAIN[name], wire.serialize(grouped)) == grouped


def scramble(message, chance):
    """Fills a message from small pools of values, so that the calls meet each other."""
    pools = {
        FieldDescriptor.TYPE_STRING: ["a", "a", "a", "b", ""],
        FieldDescriptor.TYPE_BYTES: [b"1", b"", bytes(16)],
        FieldDescriptor.TYPE_DOUBLE: [0.0, 0.5, 3.0, 100.0, float("inf")],
        FieldDescriptor.TYPE_BOOL: [False, False, True],
        FieldDescriptor.TYPE_ENUM: [0, 0, 1, 1, 2, 3],
    }
    message.SetInParent()
    for field in message.DESCRIPTOR.fields:
        if field.has_presence and chance.random() < 0.6:
            continue
        if field.name == "tasks":
            message.tasks.bounds.extend(sorted(chance.sample(range(5), 2)))
        elif field.name == "samples":
            message.samples.add(metrics={"a": 1})
        elif field.message_type:
            scramble(getattr(message, field.name), chance)
        else:
            setattr(message, field.name, chance.choice(pools.get(field.type, [0, 1, 1, 2, 3])))


def random_frame(chance, slot, groups):
    frame = coordinator_pb2.ClientFrame(slot=slot)
    if chance.random() < 0.15:
        hello, size = frame.hello, chance.choice([2, 3, 3, 3])
        hello.job, hello.nonce = "a", bytes([chance.randrange(3)]) * 16
        hello.attempt, hello.unrecoverable = chance.randrange(1000), chance.random() < 0.01
        if chance.random() < 0.9:
            hello.task_id, hello.num_tasks = slot % 3, size
            if groups:
                hello.task_id, hello.num_tasks, hello.max_tasks, hello.group_size = slot, 2, 4, 2
        return frame
    names = [field.name for field in frame.call.DESCRIPTOR.oneofs_by_name["request"].fields]
    names = [name for name in names if name != "abort" or chance.random() < 0.02]
    name = chance.choice(names + ["begin_loop"] * 8 + ["barrier", "side_barrier"] * 4)
    frame.call.id = chance.randrange(40)
    frame.call.acks.extend(chance.sample(range(40), 10))
    scramble(getattr(frame.call, name), chance)
    return frame


@pytest.mark.parametrize("groups", [False, True])
@pytest.mark.parametrize("seeds", [70, *slow(150)])
def test_no_sequence_of_frames_breaks_the_core_or_its_recovery(seeds, groups):
    answers = set()
    for seed in range(seeds):
        chance, now, store = random.Random(seed), 0.0, MemoryStore()
        timing = Timing(join_timeout=1, recovery_grace=5, job_ttl=20)
        core = Coordinator(timing, "first", now, {})
        for _ in range(400):
            now += chance.choice([0, 0, 0.01, 0.4])
            link = Link(0, chance.randrange(4))
            frame = random_frame(chance, link.slot, groups)
            try:
                event = Received(link, wire.decode(messages.ClientFrame, frame).body)
            except Invalid as invalid:
                event = Malformed(link, str(invalid), frame.call.id)
            others = [
                Disconnected(link),
                Tick(),
                admin.ExcludeTaskRequest("a", link.slot),
                admin.GetJobRequest("a"),
                admin.DeleteJobRequest("a" if chance.random() < 0.1 else "b"),
            ]
            effects = core.handle(chance.choice(others) if chance.random() < 0.1 else event, now)
            run_blocking(store.write(effects.writes))
            for send in effects.sends:
                answers.add(type(send.body))
                wire.serialize(messages.ServerFrame((), (), send.body))
            if chance.random() < 0.005:
                core = Coordinator(timing, str(now), now, run_blocking(store.load()))
    assert answers == set(messages.ServerBody.__args__)
