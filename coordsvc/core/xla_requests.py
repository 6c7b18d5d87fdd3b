"""Requests that only a front end inside the coordinator sends. JAX's protocol needs them.

Each is a variant of a request on the wire, with its fields and its checks.
"""

from coordsvc_proto.messages import DropOut, GetKey, SetupBarrier


class ThreadedBarrier(SetupBarrier):
    """A set-up barrier before the task's first begin_loop, and an in-round one after it.

    Any thread may have sent it, so the task may wait at others too, and it is in no mismatch.
    """


class RollCall(SetupBarrier):
    """Waits for the synced tasks of its set, or in a cold job for the present ones."""


class StandingGetKey(GetKey):
    """A wait that holds nobody up, and that the status leaves out."""


class SignOff(DropOut):
    """The task takes no more part, and whether it is done will be known when it exits."""
