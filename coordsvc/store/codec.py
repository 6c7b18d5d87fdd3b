"""Records as bytes. `store.proto` fixes the format, so the core's classes are free to change."""

from dataclasses import asdict
from typing import Any

from google.protobuf.message import DecodeError

from coordsvc.core.persistence import records as r
from coordsvc_proto import store_pb2, wire
from coordsvc_proto.checks import Invalid
from coordsvc_proto.messages import Answer, Released, ServerFrame, SideBarrier
from coordsvc_proto.taskset import TaskSet

FORMAT = 1

_NAMES: dict[type, str] = {
    r.JobRecord: "job",
    r.SpanRecord: "span",
    r.RoundRecord: "round",
    r.ClientRecord: "client",
    r.AnswerRecord: "answer",
    r.KeyRecord: "key",
    r.SetupRecord: "setup",
    r.SideArrivalRecord: "side_arrival",
    r.OutcomeRecord: "outcome",
    r.ToldRecord: "told",
}
_CLASSES = {name: kind for kind, name in _NAMES.items()}
# The fields that a record and its message have alike. `_pack` and `_unpack` convert the others.
_PLAIN = {
    "job": ("uid", "observers_seen", "finished", "failure"),
    "span": ("instance", "first", "last"),
    "round": ("number", "step", "highest_step", "member_done"),
    "client": (
        *("id", "incarnation", "nonce", "recoverable", "metadata", "launch_id", "last_error"),
        *("synced_since", "admitting_call", "unsynced_because", "notified"),
        *("listed_as_preempted", "void_before", "excluded", "deserted"),
    ),
    "answer": ("id", "void_if_lost"),
    "key": ("key", "value"),
    "setup": ("index", "name", "occurrence"),
    "side_arrival": ("task_id", "incarnation", "waiting_call"),
    "outcome": ("kind", "id"),
    "told": ("kind", "outcome_id", "task_id"),
}
_OPTIONAL = frozenset({"failure", "last_error", "synced_since", "waiting_call"})


def encode(record: r.Record) -> bytes:
    name = _NAMES[type(record)]
    fields: Any = {each: getattr(record, each) for each in _PLAIN[name]} | _pack(record)
    return store_pb2.Record(**{name: fields}).SerializeToString()


def decode(data: bytes) -> r.Record:
    """Raises `ValueError`."""
    try:
        stored = store_pb2.Record.FromString(data)
        if (name := stored.WhichOneof("kind")) is None:
            raise ValueError("a record is of no known kind")
        message = getattr(stored, name)
        fields = {
            each: getattr(message, each)
            if each not in _OPTIONAL or message.HasField(each)
            else None
            for each in _PLAIN[name]
        }
        record: r.Record = _CLASSES[name](**fields, **_unpack(message))
    except (DecodeError, Invalid):
        raise ValueError("a record cannot be decoded") from None
    return record


def _pack(record: r.Record) -> dict[str, Any]:
    match record:
        case r.JobRecord(sizes=sizes):
            return asdict(sizes) | {"group_size": sizes.group_size if sizes.group_size > 1 else 0}
        case r.RoundRecord():
            return {"members": record.members.bounds}
        case r.ClientRecord(setups_passed=passed):
            return {
                "replaced_nonces": record.replaced_nonces,
                "presence": record.presence.value,
                "setups_passed": passed.to_bytes((passed.bit_length() + 7) // 8, "little"),
            }
        case r.AnswerRecord():
            client_ids, incarnations, call_ids = zip(*record.recipients, strict=True)
            return {
                "answer": _pack_answer(record.answer),
                "client_ids": client_ids,
                "incarnations": incarnations,
                "call_ids": call_ids,
            }
        case r.SetupRecord():
            return {"tasks": _bounds(record.tasks), "released": wire.serialize(record.released)}
        case r.SideArrivalRecord():
            return {"request": wire.serialize(record.request)}
        case r.OutcomeRecord():
            fields = {"answer": _pack_answer(record.answer), "owed_to": record.owed_to.bounds}
            match record.topic:
                case (int() as number, name):
                    return {**fields, "round": number, "name": name}
                case (name, TaskSet() | None as tasks):
                    return {**fields, "name": name, "tasks": _bounds(tasks)}
    return {}


def _unpack(message: Any) -> dict[str, Any]:
    match message:
        case store_pb2.Job():
            tasks = (message.num_tasks, message.min_tasks, message.max_tasks)
            return {"sizes": r.Sizes(*tasks, message.group_size or 1)}
        case store_pb2.Round():
            return {"members": TaskSet(tuple(message.members))}
        case store_pb2.Client():
            return {
                "replaced_nonces": tuple(message.replaced_nonces),
                "presence": r.Presence(message.presence),
                "setups_passed": int.from_bytes(message.setups_passed, "little"),
            }
        case store_pb2.Answer():
            columns = (message.client_ids, message.incarnations, message.call_ids)
            return {
                "answer": wire.parse(ServerFrame, message.answer).body,
                "recipients": tuple(zip(*columns, strict=True)),
            }
        case store_pb2.Setup():
            return {"tasks": _tasks(message), "released": wire.parse(Released, message.released)}
        case store_pb2.SideArrival():
            return {"request": wire.parse(SideBarrier, message.request)}
        case store_pb2.Outcome():
            side = message.HasField("round")
            return {
                "topic": (message.round, message.name) if side else (message.name, _tasks(message)),
                "answer": wire.parse(ServerFrame, message.answer).body,
                "owed_to": TaskSet(tuple(message.owed_to)),
            }
    return {}


def _pack_answer(answer: Answer) -> bytes:
    return wire.serialize(ServerFrame((), (), answer))


def _bounds(tasks: TaskSet | None) -> tuple[int, ...]:
    return () if tasks is None else tasks.bounds


def _tasks(message: store_pb2.Setup | store_pb2.Outcome) -> TaskSet | None:
    return TaskSet(tuple(message.tasks)) if message.tasks else None
