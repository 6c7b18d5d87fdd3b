"""Converts between the plain values and protobuf, by matching names and following type hints."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import MISSING, fields, is_dataclass, replace
from enum import IntEnum
from functools import cache, partial
from types import NoneType, UnionType
from typing import Any, NamedTuple, NoReturn, TypeVar, cast, get_args, get_origin

from google.protobuf.message import DecodeError

from coordsvc_proto import checks, coordinator_pb2
from coordsvc_proto.checks import Invalid
from coordsvc_proto.messages import BULK_FIELDS, Call, Request, ServerBody, ServerFrame, bulk_bytes
from coordsvc_proto.taskset import NO_TASKS, TaskSet

SERVICE = coordinator_pb2.DESCRIPTOR.services_by_name["Coordinator"].full_name
NOT_LEADING = "this coordinator is standing by or stopping"
"""The details of the status UNAVAILABLE, from a coordinator that is up."""

# Every repeated field that a client can send. Converting an item costs microseconds, and millions
# fit in a message, so the length is checked first.
_LENGTH_LIMITS = {
    ("Call", "acks"): "MAX_OPEN_CALLS",
    ("Hello", "open_calls"): "MAX_OPEN_CALLS",
    ("Report", "samples"): "MAX_HISTORY_REPORTS",
    ("Sample", "metrics"): "MAX_METRICS",
    ("TaskSet", "bounds"): "MAX_TASKS",
}

_PIECE_BYTES = 1 << 20

_T = TypeVar("_T")
_Convert = Callable[[Any], Any]


def serialize(value: object) -> bytes:
    data: bytes = _message_class(type(value))(**_keywords(value)).SerializeToString()
    return data


def parse(kind: type[_T], data: bytes) -> _T:
    return decode(kind, _parse(_message_class(kind), data))


def decode(kind: type[_T], message: Any) -> _T:
    """Builds the plain value, and so raises `Invalid` if it fails its checks."""
    defaults, readers, fillers = _reading(cast(Hashable, kind))
    values = defaults.copy()
    for descriptor, value in message.ListFields():
        index, convert = readers[descriptor]
        values[index] = convert(value) if convert else value
    for index, fill in fillers:
        if values[index] is None:
            values[index] = fill()
    return kind(*values)


def call_entry(call: Call) -> bytes:
    """As a batch of one frame, for slot 0."""
    request = call.request
    keywords = {"id": call.id, "acks": call.acks, "waited": call.waited}
    keywords[_REQUEST_NAMES[type(request)]] = _keywords(request)
    data: bytes = coordinator_pb2.ClientFrame(call=keywords).SerializeToString()
    return batch_entry(data)


def answer_in(frame: coordinator_pb2.ServerFrame) -> ServerBody | None:
    """None if it is news from a later revision, which no call waits for."""
    name = frame.WhichOneof("body")
    if name is None:
        return _refuse_empty(ServerFrame, "body") if any(frame.call_ids) else None
    body: ServerBody = decode(_ANSWERS[name], getattr(frame, name))
    return body


def answer_pieces(body: ServerBody) -> list[bytes]:
    """A frame without its header, in parts that protobuf merges.

    Serializing takes three times a message's size, so a large map is taken a little at a time.
    """
    name = BULK_FIELDS.get(type(body))
    if name is None or bulk_bytes(body) <= _PIECE_BYTES:
        return [serialize(ServerFrame((), (), body))]
    without: Any = {name: {}}
    pieces = [serialize(ServerFrame((), (), replace(body, **without)))]
    items, part, size = getattr(body, name), {}, 0
    for count, (key, value) in enumerate(items.items(), 1):
        part[key] = value
        if (size := size + len(value) + len(str(key))) >= _PIECE_BYTES or count == len(items):
            fields: Any = {_ANSWER_NAMES[type(body)]: {name: part}}
            pieces.append(coordinator_pb2.ServerFrame(**fields).SerializeToString())
            part, size = {}, 0
    return pieces


def batch_entry(*parts: bytes) -> bytes:
    """One frame as a batch of its own. Such batches, joined end to end, are again a batch.

    Protobuf merges concatenated messages, so the frame may come in parts, and a release that goes
    to thousands of streams is serialized only once.
    """
    size = sum(map(len, parts))
    header = bytearray(b"\x0a")  # Field 1, length-delimited; the length follows as a varint.
    while size > 0x7F:
        header.append(size & 0x7F | 0x80)
        size >>= 7
    header.append(size)
    return b"".join((header, *parts))


def client_frames(data: bytes | memoryview) -> Sequence[coordinator_pb2.ClientFrame]:
    frames: Sequence[coordinator_pb2.ClientFrame] = _parse(coordinator_pb2.ClientBatch, data).frames
    return frames


def server_frames(data: bytes) -> Sequence[coordinator_pb2.ServerFrame]:
    frames: Sequence[coordinator_pb2.ServerFrame] = _parse(coordinator_pb2.ServerBatch, data).frames
    return frames


def malformed(kind: str) -> Invalid:
    return Invalid(f"the message is not a {kind}; follow coordinator.proto")


def _parse(message_class: Any, data: bytes | memoryview) -> Any:
    try:
        return message_class.FromString(data)
    except DecodeError:
        raise malformed(message_class.DESCRIPTOR.full_name) from None


def _message_class(kind: type) -> Any:
    return getattr(coordinator_pb2, kind.__name__)


def _choices(kind: type, name: str, hint: Any) -> dict[str, type] | None:
    """The plain class for each field of the oneof called `name`, or None if it is no oneof."""
    oneof = _message_class(kind).DESCRIPTOR.oneofs_by_name.get(name)
    if oneof is None:
        return None
    classes = {choice.__name__: choice for choice in get_args(hint)}
    return {field.name: classes[field.message_type.name] for field in oneof.fields}


def _without_none(hint: Any) -> Any:
    if isinstance(hint, UnionType):
        (hint,) = set(get_args(hint)) - {NoneType}
    return hint


def _each(hint: Any, converter: Callable[[Any], _Convert | None]) -> _Convert | None:
    """Lifts the conversion of single values to the tuple or dict that `hint` may describe."""
    if get_origin(hint) is tuple:
        item = converter(get_args(hint)[0])
        return tuple if item is None else lambda items: tuple(map(item, items))
    if get_origin(hint) is dict:
        value = converter(get_args(hint)[1])
        if value is None:
            return lambda mapping: dict(mapping) if mapping else {}
        # Protobuf's maps have no order, and these are the tables that people read.
        return lambda mapping: {key: value(mapping[key]) for key in sorted(mapping)}
    return converter(hint)


def _keywords(value: Any) -> dict[str, Any]:
    """The arguments for the protobuf class, which takes nested messages as dicts."""
    keywords = {}
    for name, unset, oneof_names, convert in _writers(value.__class__):
        item = getattr(value, name)
        if item is None or item is unset:
            continue
        if oneof_names:
            keywords[oneof_names[type(item)]] = _keywords(item)
        else:
            keywords[name] = convert(item) if convert else item
    return keywords


def _encoder(hint: Any) -> _Convert | None:
    return _keywords if is_dataclass(hint) else None


def _map_encoder(hint: Any) -> _Convert | None:
    if not is_dataclass(hint):
        return None
    # Older protobuf runtimes take no dicts as the values of a map.
    return lambda value: _message_class(type(value))(**_keywords(value))


@cache
def _writers(kind: Any) -> list[tuple[str, object, dict[type, str], _Convert | None]]:
    """For each field: its name, a value that need not be sent, and how to convert others."""
    writers: list[tuple[str, object, dict[type, str], _Convert | None]] = []
    for field, unset in zip(fields(kind), _reading(kind).defaults, strict=True):
        if choices := _choices(kind, field.name, field.type):
            names = {choice: name for name, choice in choices.items()}
            writers.append((field.name, None, names, None))
        else:
            hint = _without_none(field.type)
            encoder = _map_encoder if get_origin(hint) is dict else _encoder
            writers.append((field.name, unset, {}, _each(hint, encoder)))
    return writers


def _decoder(hint: Any) -> _Convert | None:
    if issubclass(hint, IntEnum):
        return lambda number: _enum_member(hint, number)
    if hint is TaskSet:
        return lambda message: decode(TaskSet, message) if message.bounds else NO_TASKS
    if is_dataclass(hint):
        return partial(decode, cast(type, hint))
    return None


def _enum_member(kind: type[IntEnum], number: int) -> IntEnum:
    try:
        return kind(number)
    except ValueError:
        raise Invalid(f"{number} is not a value of {kind.__name__} in this release") from None


class _Reading(NamedTuple):
    """How to decode one kind. Most fields of most messages are unset, and cost nothing."""

    defaults: list[Any]
    """The arguments for an empty message."""
    readers: dict[Any, tuple[int, _Convert | None]]
    """By the descriptor of a field: its place in the arguments, and its conversion."""
    fillers: list[tuple[int, Callable[[], Any]]]
    """For the arguments whose default cannot be shared, or that have none."""


@cache
def _reading(kind: Any) -> _Reading:
    empty = _message_class(kind)()
    descriptors = empty.DESCRIPTOR.fields_by_name
    reading = _Reading([], {}, [])
    for index, field in enumerate(fields(kind)):
        name, default = field.name, None
        if choices := _choices(kind, name, field.type):
            for choice, plain in choices.items():
                reading.readers[descriptors[choice]] = (index, partial(decode, plain))
            reading.fillers.append((index, partial(_refuse_empty, kind, name)))
        else:
            convert = _field_decoder(kind, name, field.type)
            reading.readers[descriptors[name]] = (index, convert)
            if get_origin(field.type) is dict:
                reading.fillers.append((index, dict))
            elif descriptors[name].has_presence and field.default is not MISSING:
                default = field.default  # Such as a size of 1, from a release that has no groups.
            elif not isinstance(field.type, UnionType):
                default = convert(getattr(empty, name)) if convert else getattr(empty, name)
        reading.defaults.append(default)
    return reading


def _refuse_empty(kind: type, name: str) -> NoReturn:
    raise Invalid(
        f"the {kind.__name__} has no {name} that this release knows; "
        "set one, or upgrade coordsvc on the receiving side"
    )


def _field_decoder(kind: type, name: str, hint: Any) -> _Convert | None:
    convert = _each(_without_none(hint), _decoder)
    if (limit := _LENGTH_LIMITS.get((kind.__name__, name))) is None or convert is None:
        return convert
    what = f"the number of {name} in the {kind.__name__}"

    def within_limit(items: Any) -> Any:
        checks.within(limit, len(items), what, "send fewer")
        return convert(items)

    return within_limit


_ANSWERS: Any = _choices(ServerFrame, "body", ServerBody)
_ANSWER_NAMES = {kind: name for name, kind in _ANSWERS.items()}
_REQUEST_NAMES = {kind: name for name, kind in (_choices(Call, "request", Request) or {}).items()}
