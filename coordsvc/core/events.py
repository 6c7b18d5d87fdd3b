"""What can happen to a coordinator. Operators' commands are in `coordsvc_proto.admin`."""

from collections.abc import Sequence
from typing import NamedTuple

from coordsvc_proto.messages import Barrier, BeginLoop, Call, Hello
from coordsvc_proto.value import value


class Link(NamedTuple):
    """One client's place on one stream. A reconnect makes a new link."""

    stream: int
    slot: int


@value
class Received:
    link: Link
    message: Hello | Call


CallsBySlot = dict[int, tuple[int, Sequence[int], float]]
"""Of each, the id, the acks and `waited`."""


@value
class Arrivals:
    """Calls that make the same request, each on a link of its own.

    They mean what a `Received` for each would, and share its costs.
    """

    request: Barrier | BeginLoop
    calls: dict[int, CallsBySlot]
    """By stream."""


@value
class Malformed:
    """A frame failed its checks. Without a call id to answer, the link is dismissed."""

    link: Link
    reason: str
    call_id: int = 0
    acks: tuple[int, ...] = ()


@value
class Disconnected:
    link: Link


@value
class StreamClosed:
    """Disconnects every link on it."""

    stream: int


@value
class Tick:
    """Time has passed, and nothing else."""


Event = Received | Arrivals | Malformed | Disconnected | StreamClosed | Tick
