"""The rules, as a state machine: an event and the time go in, and effects come out."""

from coordsvc.core.coordinator import Coordinator
from coordsvc.core.effects import BarrierKind, Effects, LogLine, Refused, Send, Write
from coordsvc.core.events import (
    Arrivals,
    Disconnected,
    Event,
    Link,
    Malformed,
    Received,
    StreamClosed,
    Tick,
)
from coordsvc.core.status import Census
from coordsvc.core.timing import Timing

__all__ = [
    "Arrivals",
    "BarrierKind",
    "Census",
    "Coordinator",
    "Disconnected",
    "Effects",
    "Event",
    "Link",
    "LogLine",
    "Malformed",
    "Received",
    "Refused",
    "Send",
    "StreamClosed",
    "Tick",
    "Timing",
    "Write",
]
