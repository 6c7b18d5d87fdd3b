"""What can happen to a coordinator. Operators' commands are in `coordsvc_proto.admin`."""

from dataclasses import dataclass
from typing import NamedTuple

from coordsvc_proto.messages import Call, Hello


class Link(NamedTuple):
    """One client's place on one stream. A reconnect makes a new link."""

    stream: int
    slot: int


@dataclass(frozen=True, slots=True)
class Received:
    link: Link
    message: Hello | Call


@dataclass(frozen=True, slots=True)
class Malformed:
    """A frame failed its checks. Without a call id to answer, the link is dismissed."""

    link: Link
    reason: str
    call_id: int = 0
    acks: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class Disconnected:
    link: Link


@dataclass(frozen=True, slots=True)
class StreamClosed:
    """Disconnects every link on it."""

    stream: int


@dataclass(frozen=True, slots=True)
class Tick:
    """Time has passed, and nothing else."""


Event = Received | Malformed | Disconnected | StreamClosed | Tick
