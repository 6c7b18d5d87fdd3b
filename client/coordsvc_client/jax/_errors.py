"""The errors that training adds to the client's."""

import traceback

from coordsvc_client import CoordinationError


class StepAborted(CoordinationError):
    """This attempt at the step is over. Let it pass through `step_fn`, and `train` tries again."""


class CheckpointError(CoordinationError):
    """A checkpoint that is needed cannot be read or written. Mend the storage."""


class MateGone(CoordinationError):
    """Another process of this group has left or failed, so this one can agree on nothing more."""


class Damaged(Exception):
    """This checkpoint cannot be used, though an earlier one may."""


class Incomplete(Damaged):
    """Parts of this copy are missing, and nothing else is wrong with it."""


class Unfinished(Damaged):
    """Its writer failed, or died, halfway through writing or uploading it."""


StepAborted.__module__ = CheckpointError.__module__ = "coordsvc_client.jax"


def describe(error: BaseException) -> str:
    """Short enough for a payload that every member receives."""
    if isinstance(error, StepAborted | CheckpointError | Damaged):
        return str(error)[:1000]
    return "".join(traceback.format_exception_only(error)).strip()[:1000]


def release_frames(error: BaseException) -> None:
    """Frees the arrays in its tracebacks now. A task or future that holds it forms a cycle."""
    unseen, seen = [error], set()
    while unseen:
        if id(each := unseen.pop()) not in seen:
            seen.add(id(each))
            traceback.clear_frames(each.__traceback__)
            unseen += filter(None, (each.__cause__, each.__context__))
            unseen += each.exceptions if isinstance(each, BaseExceptionGroup) else ()
