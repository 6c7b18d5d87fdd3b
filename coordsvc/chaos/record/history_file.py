"""A history as JSON lines: a header, and then its operations, faults and events.

Each line is an object with one key, which names its kind. Fields have the names that they have in
`history.py`, and are left out where they have their defaults. Bytes are in hexadecimal.

Version 2 adds an operation's `ahead` and `awaited`, for `rnd.end`, and version 3 the run's
`group_size`. A history gets the lowest version that holds it, so that earlier releases can open it.
"""

import json
import math
from collections.abc import Callable
from dataclasses import MISSING, fields, is_dataclass, replace
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, cast, get_args, get_origin

from coordsvc.chaos.record.history import Event, Fault, History, Operation
from coordsvc_proto.checks import Invalid

FORMAT, VERSIONS = "coordsvc-history", (1, 2, 3)
_LISTS = {"operation": Operation, "fault": Fault, "event": Event}


def save(history: History, path: Path) -> None:
    lists = {name: getattr(history, f"{name}s") for name in _LISTS}
    version = _version(history)
    header = {"format": FORMAT, "version": version, "records": sum(map(len, lists.values()))}
    header["run"] = _plain(replace(history, operations=[], faults=[], events=[]))
    with path.open("w", encoding="ascii") as file:
        print(json.dumps(header), file=file)
        for name, items in lists.items():
            for item in items:
                print(json.dumps({name: _plain(item)}, separators=(",", ":")), file=file)


def load(path: Path) -> History:
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            history, expected = _read_header(path, file.readline())
            for number, line in enumerate(file, start=2):
                if line.strip():
                    _read_line(history, line, f"line {number} of {path}")
    except OSError as error:
        raise Invalid(f"cannot read {path}: {error.strerror}; give a history.jsonl") from None
    if (found := len(history.operations) + len(history.faults) + len(history.events)) != expected:
        raise Invalid(f"{path} has {found} of its {expected} records; copy the whole file again")
    return history


def _version(history: History) -> int:
    if history.group_size > 1:
        return 3
    return 2 if any(each.ahead for each in history.operations) else 1


_DAMAGE = (ValueError, TypeError, KeyError, AttributeError, RecursionError)


def _read_header(path: Path, line: str) -> tuple[History, int]:
    try:
        header = json.loads(line)
        if header["format"] != FORMAT:
            raise ValueError
        if (version := header["version"]) in VERSIONS:
            history = _reader(History)(header["run"])
            if history.group_size < 1:
                raise ValueError
            return history, header["records"]
    except _DAMAGE:
        raise Invalid(f"{path} is no history; give one that coordsvc chaos wrote") from None
    raise Invalid(f"{path} has version {version!r} of the history format; upgrade coordsvc")


def _read_line(history: History, line: str, where: str) -> None:
    try:
        ((name, value),) = json.loads(line).items()
        getattr(history, f"{name}s").append(_reader(_LISTS[name])(value))
    except _DAMAGE:
        raise Invalid(f"{where} is damaged; copy the file again") from None


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.hex()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    kind: Any = type(value)
    if is_dataclass(value):
        items = ((name, getattr(value, name), default) for name, default in _defaults(kind))
        return {name: _plain(item) for name, item, default in items if item != default}
    return value


@cache
def _defaults(kind: Any) -> list[tuple[str, Any]]:
    return [
        (each.name, each.default if each.default_factory is MISSING else each.default_factory())
        for each in fields(kind)
    ]


@cache
def _reader(hint: Any) -> Callable[[Any], Any]:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is UnionType:
        (inner,) = (_reader(each) for each in arguments if each is not NoneType)
        return lambda value: None if value is None else inner(value)
    if origin is dict:
        item = _reader(arguments[1])
        return lambda value: {int(key): item(each) for key, each in value.items()}
    if origin is list or (origin is tuple and arguments[-1] is ...):
        item = _reader(arguments[0])
        return lambda value: origin(map(item, value))
    if origin is tuple:
        items = [_reader(each) for each in arguments]
        return lambda value: tuple(read(each) for read, each in zip(items, value, strict=True))
    if origin is Literal:
        return {each: each for each in arguments}.__getitem__
    if is_dataclass(hint):
        readers = {each.name: _reader(cast(Any, each.type)) for each in fields(hint)}
        build: Any = hint
        return lambda value: build(**{name: readers[name](each) for name, each in value.items()})
    return bytes.fromhex if hint is bytes else lambda value: _checked(value, hint)


def _checked(value: Any, kind: type) -> Any:
    if not (math.isfinite(value) if kind is float else isinstance(value, kind)):
        raise TypeError
    return value
