"""What can happen to a coordinator. Operators' commands are in `coordsvc_proto.admin`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from coordsvc_proto.messages import Barrier, BeginLoop, Call, Hello


class Link(NamedTuple):
    """One client's place on one stream. A reconnect makes a new link."""

    stream: int
    slot: int


@dataclass(frozen=True, slots=True)
class Received:
    link: Link
    message: Hello | Call


@dataclass(frozen=True, slots=True)
class Arrivals:
    """Calls that make the same request, from different slots of one stream.

    They mean what a `Received` for each would, and share its costs.
    """

    stream: int
    request: Barrier | BeginLoop
    calls: dict[int, tuple[int, Sequence[int], float]]
    """The id, the acks and `waited`, by slot."""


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


Event = Received | Arrivals | Malformed | Disconnected | StreamClosed | Tick
