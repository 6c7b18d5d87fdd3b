"""What a worker's probe and the chaos run or test that listens to it say to each other.

They exchange a line of JSON, and then the probe sends frames: `HEADER`, and a protobuf body.
If the listener's line says that it `routes`, the probe asks for the way to a peer's data port with
one more exchange of lines, on a connection of its own.
"""

import struct
from collections.abc import Callable
from enum import IntEnum

from coordsvc_proto.messages import Answer

VERSION = 2
"""A listener also understands the versions before its own."""
HEADER = struct.Struct("!BdQ?I")
"""The kind, the monotonic time, a call's number, whether it waits for `GO`, and the body's size."""
GO = struct.Struct("!QB")
"""A call's number, and a `Go`."""
DIGEST = struct.Struct("!II")
"""A size and a CRC, in place of a user's bytes."""

Answered = Callable[[Answer | None], None]
"""Takes None for a call that was cancelled."""


class Frame(IntEnum):
    CONNECTED = 0
    ASKED = 1
    ANSWERED = 2
    CANCELLED = 3
    DISCONNECTED = 4
    ASKED_AHEAD = 5
    """For the begin_loop that goes with the barrier just asked."""
    AWAITED = 6
    """The program has begun to wait for that begin_loop."""
    PEER_WAIT_BEGAN = 7
    """Its body is the text of what the worker waits for, such as "sum"."""
    PEER_WAIT_ENDED = 8


class Go(IntEnum):
    SEND = 0
    RETURN = 1
    SEND_BARRIER_ALONE = 2
    """Without its begin_loop, since the test wants to stop the worker between the two."""
