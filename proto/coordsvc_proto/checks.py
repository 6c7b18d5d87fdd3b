"""Checks on the fields of a request. Clients run them before sending and the server after."""

from itertools import pairwise

from coordsvc_proto import limits
from coordsvc_proto.taskset import TaskSet


class Invalid(Exception):
    """A request is malformed or past a limit. The message gives the cause and the remedy."""


def within(limit: str, amount: int, what: str, remedy: str) -> None:
    """Refuses an `amount` above the limit of that name."""
    if amount > getattr(limits, limit):
        raise Invalid(excess(limit, amount, what, remedy))


def excess(limit: str, amount: int, what: str, remedy: str) -> str:
    return f"{what} is {amount:,}, over the limit {limit} = {getattr(limits, limit):,}; {remedy}"


def text(value: str, what: str, limit: str = "MAX_NAME_BYTES") -> None:
    if not isinstance(value, str):
        raise Invalid(f"{what} must be a str, not {type(value).__name__}")
    try:
        size = len(value) if value.isascii() else len(value.encode())
    except UnicodeEncodeError:
        raise Invalid(f"{what} {value[:80]!r} is not valid Unicode; use UTF-8 text") from None
    if size > getattr(limits, limit):
        raise Invalid(excess(limit, size, f"the length in bytes of {what}", "shorten it"))


def name(value: str, what: str) -> None:
    text(value, what)
    if not value:
        raise Invalid(f"{what} is empty; give one")


def duration(value: float | None, what: str) -> None:
    if value is not None and not value >= 0:
        raise Invalid(f"{what} is {value}; give seconds from 0 up, or None to wait for ever")


def count(value: int | None, what: str, limit: str, lowest: int = 0) -> None:
    if value is None:
        return
    if value < lowest:
        raise Invalid(f"{what} is {value}; give {lowest} or more")
    within(limit, value, what, "give a smaller one")


def task_id(value: int | None, what: str = "task_id") -> None:
    if value is not None and not 0 <= value < limits.MAX_TASKS:
        raise Invalid(
            f"{what} is {value}; give an id from 0 up, "
            f"below the limit MAX_TASKS = {limits.MAX_TASKS:,}"
        )


def task_set(tasks: TaskSet | None) -> None:
    if tasks is None:
        return
    bounds = tasks.bounds
    if not bounds:
        raise Invalid("tasks is empty; name at least the caller, or leave it out to mean all")
    if len(bounds) % 2 or any(low >= high for low, high in pairwise(bounds)):
        raise Invalid("the bounds of tasks must be strictly increasing and even in number")
    task_id(bounds[0], "an id in tasks")
    task_id(bounds[-1] - 1, "an id in tasks")


def arrival(barrier: str, payload: bytes | None, timeout: float | None) -> None:
    name(barrier, "the barrier's name")
    if barrier == "begin_loop":
        raise Invalid("the name 'begin_loop' is reserved; call begin_loop() or loop() for it")
    if payload is not None:
        remedy = "put the data in shared storage and pass its name"
        within("MAX_PAYLOAD_BYTES", len(payload), "the payload's size in bytes", remedy)
    duration(timeout, "timeout")


def clip_error(message: str) -> str:
    """Fits an error's text to its limit, since refusing to report a failure would help nobody."""
    encoded = message.encode(errors="backslashreplace")
    if len(encoded) <= limits.MAX_ERROR_BYTES:
        return encoded.decode()
    mark = f" [cut at the limit MAX_ERROR_BYTES = {limits.MAX_ERROR_BYTES:,}]"
    return encoded[: limits.MAX_ERROR_BYTES - len(mark)].decode(errors="ignore") + mark
