"""Converts between the plain values and protobuf, by matching names and following type hints."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import fields, is_dataclass
from enum import IntEnum
from functools import cache, partial
from types import NoneType, UnionType
from typing import Any, TypeVar, cast, get_args, get_origin

from google.protobuf.message import DecodeError

from coordsvc_proto import checks, coordinator_pb2
from coordsvc_proto.checks import Invalid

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

_T = TypeVar("_T")
_Convert = Callable[[Any], Any]


def serialize(value: object) -> bytes:
    data: bytes = _message_class(type(value))(**_keywords(value)).SerializeToString()
    return data


def parse(kind: type[_T], data: bytes) -> _T:
    return decode(kind, _parse(_message_class(kind), data))


def decode(kind: type[_T], message: Any) -> _T:
    """Builds the plain value, and so raises `Invalid` if it fails its checks."""
    return kind(*[read(message) for read in _readers(cast(Hashable, kind))])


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


def client_frames(data: bytes) -> Sequence[coordinator_pb2.ClientFrame]:
    frames: Sequence[coordinator_pb2.ClientFrame] = _parse(coordinator_pb2.ClientBatch, data).frames
    return frames


def server_frames(data: bytes) -> Sequence[coordinator_pb2.ServerFrame]:
    frames: Sequence[coordinator_pb2.ServerFrame] = _parse(coordinator_pb2.ServerBatch, data).frames
    return frames


def _parse(message_class: Any, data: bytes) -> Any:
    try:
        return message_class.FromString(data)
    except DecodeError:
        name = message_class.DESCRIPTOR.full_name
        raise Invalid(f"the message is not a {name}; follow coordinator.proto") from None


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
    for name, oneof_names, convert in _writers(value.__class__):
        item = getattr(value, name)
        if item is None:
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
def _writers(kind: Any) -> list[tuple[str, dict[type, str], _Convert | None]]:
    writers: list[tuple[str, dict[type, str], _Convert | None]] = []
    for field in fields(kind):
        if choices := _choices(kind, field.name, field.type):
            writers.append((field.name, {choice: name for name, choice in choices.items()}, None))
        else:
            hint = _without_none(field.type)
            encoder = _map_encoder if get_origin(hint) is dict else _encoder
            writers.append((field.name, {}, _each(hint, encoder)))
    return writers


def _decoder(hint: Any) -> _Convert | None:
    if issubclass(hint, IntEnum):
        return lambda number: _enum_member(hint, number)
    if is_dataclass(hint):
        return partial(decode, cast(type, hint))
    return None


def _enum_member(kind: type[IntEnum], number: int) -> IntEnum:
    try:
        return kind(number)
    except ValueError:
        raise Invalid(f"{number} is not a value of {kind.__name__} in this release") from None


@cache
def _readers(kind: Any) -> list[_Convert]:
    return [_reader(kind, field.name, field.type) for field in fields(kind)]


def _reader(kind: type, name: str, hint: Any) -> _Convert:
    if choices := _choices(kind, name, hint):

        def read_choice(message: Any) -> Any:
            chosen = message.WhichOneof(name)
            if chosen is None:
                raise Invalid(
                    f"the {kind.__name__} has no {name} that this release knows; "
                    "set one, or upgrade coordsvc on the receiving side"
                )
            return decode(choices[chosen], getattr(message, chosen))

        return read_choice

    optional = isinstance(hint, UnionType)
    convert = _each(_without_none(hint), _decoder)
    limit = _LENGTH_LIMITS.get((kind.__name__, name))
    what = f"the number of {name} in the {kind.__name__}"

    def read(message: Any) -> Any:
        if optional and not message.HasField(name):
            return None
        value = getattr(message, name)
        if limit is not None:
            checks.within(limit, len(value), what, "send fewer")
        return convert(value) if convert else value

    return read
