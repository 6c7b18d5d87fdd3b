"""How a block of the program has ended."""

from coordsvc_client._errors import JobFinished, Preempted
from coordsvc_proto.net.environment import ENDED_WITH_GROUP

__all__ = ["ENDED_WITH_GROUP", "is_normal_exit"]


def is_normal_exit(error: BaseException | None) -> bool:
    clean_exit = isinstance(error, SystemExit) and error.code in (0, None)
    return error is None or clean_exit or isinstance(error, Preempted | JobFinished)
