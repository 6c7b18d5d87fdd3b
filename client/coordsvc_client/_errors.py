"""The client's errors, chosen by what the caller should do next."""

from coordsvc_proto.messages import Error, ErrorCode

RoundKey = tuple[bytes, int]
"""An incarnation's nonce and a round's number."""


class CoordinationError(Exception):
    """The base of every error that the client raises."""


class Unsynced(CoordinationError):
    """This task is out of the round. Go back to `begin_loop`; `with rnd:` does that for you."""

    _round: RoundKey | None = None


class BarrierTimeout(CoordinationError):
    """The barrier did not release in time. Try again, or give up."""

    missing: tuple[int, ...] = ()
    arrived: tuple[int, ...] = ()


class BarrierMismatch(CoordinationError):
    """The tasks wait at different barriers, or report different steps. Fix the program."""

    waiting: dict[int, str]
    """The name of the barrier at which each task waited."""


class Superseded(CoordinationError):
    """Another process has taken this task id. Exit."""


class Preempted(CoordinationError):
    """This task has left before the end of the job. Exit, to be restarted."""


class JobFinished(CoordinationError):
    """The others have finished the job. Exit with success."""


class JobFailed(CoordinationError):
    """The job was aborted or deleted, or lost a client that it cannot do without. Exit."""


class KeyExists(CoordinationError):
    """The key is already set. Read it, or pass `overwrite=True`."""


class KeyTimeout(CoordinationError):
    """Nobody set the key in time."""


class InvalidRequest(CoordinationError):
    """An argument is wrong or past a limit, and nothing was changed. Fix the call."""


class AccessDenied(CoordinationError):
    """A token or a certificate was refused, this client's or the coordinator's. Fix it."""


class CoordinatorUnavailable(CoordinationError):
    """No coordinator answered within `connect_timeout`. This client is finished."""


_CLASSES: dict[ErrorCode, type[CoordinationError]] = {
    ErrorCode.UNSYNCED: Unsynced,
    ErrorCode.BARRIER_TIMEOUT: BarrierTimeout,
    ErrorCode.BARRIER_MISMATCH: BarrierMismatch,
    ErrorCode.SUPERSEDED: Superseded,
    ErrorCode.PREEMPTED: Preempted,
    ErrorCode.JOB_FINISHED: JobFinished,
    ErrorCode.JOB_FAILED: JobFailed,
    ErrorCode.KEY_EXISTS: KeyExists,
    ErrorCode.KEY_TIMEOUT: KeyTimeout,
    ErrorCode.INVALID_REQUEST: InvalidRequest,
    ErrorCode.ACCESS_DENIED: AccessDenied,
    ErrorCode.UNAVAILABLE: CoordinatorUnavailable,
    ErrorCode.LEFT: InvalidRequest,
}

for _class in (CoordinationError, *_CLASSES.values()):
    _class.__module__ = "coordsvc_client"  # Tracebacks show the name that users import.


def to_exception(error: Error, round_key: RoundKey | None = None) -> CoordinationError:
    exception = _CLASSES.get(error.code, CoordinationError)(error.message)
    if isinstance(exception, Unsynced):
        exception._round = round_key
    elif isinstance(exception, BarrierTimeout):
        exception.missing, exception.arrived = tuple(error.missing), tuple(error.arrived)
    elif isinstance(exception, BarrierMismatch):
        places = ((task, name) for name, tasks in error.waiting.items() for task in tasks)
        exception.waiting = dict(sorted(places))
    return exception
