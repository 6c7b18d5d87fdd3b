"""Turns what callers pass into the protocol's types, or says what is wrong with it."""

import operator
from collections.abc import Iterable
from itertools import islice
from types import TracebackType
from typing import Any

from coordsvc_client._errors import InvalidRequest
from coordsvc_proto import checks, limits
from coordsvc_proto.checks import Invalid
from coordsvc_proto.messages import OnTimeout
from coordsvc_proto.taskset import TaskSet

Vote = tuple[bool, bytes | None, float | None, OnTimeout]
"""A `Barrier`'s fields from `votes_no` to `on_timeout`."""

_POLICIES = {"fail": OnTimeout.FAIL, "exclude": OnTimeout.EXCLUDE}


class _Checked:
    """Gives a failed check its public type."""

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if isinstance(error, Invalid):
            raise InvalidRequest(str(error)) from None


checked = _Checked()


def integer(value: Any, what: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise Invalid(f"{what} must be an integer, not {brief(value)}") from None


def optional_integer(value: Any, what: str) -> int | None:
    return None if value is None else integer(value, what)


def seconds(value: Any, what: str) -> float | None:
    if value is None:
        return None
    try:
        number = float(value.__float__())
    except (AttributeError, TypeError, ValueError, OverflowError):
        raise Invalid(f"{what} must be a number of seconds or None, not {brief(value)}") from None
    checks.duration(number, what)
    return number


def data(value: Any, what: str) -> bytes:
    if not isinstance(value, bytes | bytearray | memoryview):
        raise Invalid(
            f"{what} must be bytes, not {type(value).__name__}; "
            "use .encode() for text and .tobytes() for a NumPy array"
        )
    return bytes(value)


def optional_data(value: Any, what: str) -> bytes | None:
    return None if value is None else data(value, what)


def truth(value: Any, what: str) -> bool:
    try:
        return bool(value)
    except (TypeError, ValueError):
        raise Invalid(f"{what} must be one truth value, not {brief(value)}") from None


def task_set(tasks: Any) -> TaskSet | None:
    if tasks is None:
        return None
    if not isinstance(tasks, Iterable) or isinstance(tasks, str | bytes):
        raise Invalid(f"tasks must be a collection of task ids, not {brief(tasks)}")
    ids = [integer(each, "an id in tasks") for each in islice(tasks, limits.MAX_TASKS + 1)]
    checks.within("MAX_TASKS", len(ids), "the number of ids in tasks", "name fewer")
    return TaskSet.of(ids)


def timeout_policy(value: Any) -> OnTimeout:
    if not isinstance(value, str) or value not in _POLICIES:
        raise Invalid(f"on_timeout must be 'fail' or 'exclude', not {brief(value)}")
    return _POLICIES[value]


def vote(ok: Any, payload: Any, timeout: Any, on_timeout: Any) -> Vote:
    return (
        not truth(ok, "ok"),
        optional_data(payload, "payload"),
        seconds(timeout, "timeout"),
        timeout_policy(on_timeout),
    )


def brief(value: object) -> str:
    shown = repr(value)
    return shown if len(shown) <= 60 else f"{shown[:57]}..."
