"""The messages of a session as plain frozen values. Requests are checked when they are built.

Each class has the name and the fields of a message in `coordinator.proto`, which documents them.
"""

import math
from dataclasses import field, replace
from enum import IntEnum

from coordsvc_proto import checks
from coordsvc_proto.status import JobStatus, Sample
from coordsvc_proto.taskset import NO_TASKS, TaskSet
from coordsvc_proto.value import value

REVISION = 4
"""Of `coordinator.proto`. Raise it with each release that adds to that file."""
NONCE_BYTES = 16
MAX_CALL_ID = 2**64 - 2
"""A barrier's `begin_loop` takes the id after it, which must fit too."""
COUNTER_RANGE = range(-(2**63), 2**63)


class ErrorCode(IntEnum):
    UNKNOWN = 0
    UNSYNCED = 1
    BARRIER_TIMEOUT = 2
    BARRIER_MISMATCH = 3
    SUPERSEDED = 4
    PREEMPTED = 5
    JOB_FINISHED = 6
    JOB_FAILED = 7
    KEY_EXISTS = 8
    KEY_TIMEOUT = 9
    INVALID_REQUEST = 10
    ACCESS_DENIED = 11
    UNAVAILABLE = 12
    CANCELLED = 13
    LEFT = 14

    @classmethod
    def _missing_(cls, value: object) -> "ErrorCode":
        return cls.UNKNOWN  # From a newer coordinator; its message still explains it.


class OnTimeout(IntEnum):
    FAIL = 0
    EXCLUDE = 1


class LeaveReason(IntEnum):
    UNSPECIFIED = 0
    DONE = 1
    PREEMPTED = 2
    FAILED = 3


@value
class BeginLoop:
    step: int | None = None
    timeout: float | None = None
    on_timeout: OnTimeout = OnTimeout.FAIL
    quorum_timeout: float | None = None
    step_read_after_round: int | None = None

    def __post_init__(self) -> None:
        checks.count(self.step, "step", "MAX_STEP")
        checks.duration(self.timeout, "timeout")
        checks.duration(self.quorum_timeout, "quorum_timeout")


@value
class Barrier:
    round: int
    name: str
    tasks: TaskSet | None = None
    votes_no: bool = False
    payload: bytes | None = None
    timeout: float | None = None
    on_timeout: OnTimeout = OnTimeout.FAIL
    begin_loop: BeginLoop | None = None
    step_unless_ok: int | None = None

    def __post_init__(self) -> None:
        checks.arrival(self.name, self.payload, self.timeout)
        checks.task_set(self.tasks)
        checks.count(self.step_unless_ok, "step_unless_ok", "MAX_STEP")

    def begin_loop_after(self, released: "Released") -> BeginLoop:
        assert self.begin_loop is not None
        if self.step_unless_ok is None or not (released.departed or released.objected):
            return self.begin_loop
        return replace(self.begin_loop, step=self.step_unless_ok)


@value
class SetupBarrier:
    name: str
    tasks: TaskSet | None = None
    occurrence: int = 0
    votes_no: bool = False
    payload: bytes | None = None
    timeout: float | None = None

    def __post_init__(self) -> None:
        checks.arrival(self.name, self.payload, self.timeout)
        checks.task_set(self.tasks)


@value
class SideBarrier:
    round: int
    name: str
    votes_no: bool = False
    payload: bytes | None = None
    timeout: float | None = None

    def __post_init__(self) -> None:
        checks.arrival(self.name, self.payload, self.timeout)


@value
class WaitDeparture:
    round: int
    world_size: int


@value
class DropOut:
    pass


@value
class Cancel:
    call_id: int
    drop_out: bool = False


@value
class NotifyPreemption:
    pass


@value
class Abort:
    reason: str

    def __post_init__(self) -> None:
        checks.text(self.reason, "the reason", "MAX_ERROR_BYTES")


@value
class WaitFinished:
    pass


@value
class Leave:
    reason: LeaveReason
    error: str = ""
    last_round: int | None = None

    def __post_init__(self) -> None:
        if self.reason is LeaveReason.UNSPECIFIED:
            raise checks.Invalid("the Leave has no reason; give done, preempted or failed")
        checks.text(self.error, "the error", "MAX_ERROR_BYTES")


@value
class SetKey:
    key: str
    value: bytes
    overwrite: bool = False

    def __post_init__(self) -> None:
        checks.name(self.key, "the key")
        remedy = "put the data in shared storage and store its name"
        checks.within("MAX_VALUE_BYTES", len(self.value), "the value's size in bytes", remedy)


@value
class GetKey:
    key: str
    wait: bool = False
    timeout: float | None = None

    def __post_init__(self) -> None:
        checks.name(self.key, "the key")
        checks.duration(self.timeout, "timeout")


@value
class ListKeys:
    prefix: str

    def __post_init__(self) -> None:
        checks.text(self.prefix, "the prefix")


@value
class DeleteKey:
    key: str

    def __post_init__(self) -> None:
        checks.name(self.key, "the key")


@value
class IncrementKey:
    key: str
    by: int = 1

    def __post_init__(self) -> None:
        checks.name(self.key, "the key")
        if self.by not in COUNTER_RANGE:
            raise checks.Invalid("by does not fit a signed 64-bit integer; give a smaller one")


@value
class Report:
    samples: tuple[Sample, ...]


@value
class GetStatus:
    brief: bool = False


Request = (
    BeginLoop
    | Barrier
    | SetupBarrier
    | SideBarrier
    | WaitDeparture
    | DropOut
    | Cancel
    | NotifyPreemption
    | Abort
    | WaitFinished
    | Leave
    | SetKey
    | GetKey
    | ListKeys
    | DeleteKey
    | IncrementKey
    | Report
    | GetStatus
)


@value
class Hello:
    job: str
    task_id: int | None
    nonce: bytes
    attempt: int = 1
    job_uid: str = ""
    open_calls: tuple[int, ...] = ()
    num_tasks: int | None = None
    min_tasks: int | None = None
    max_tasks: int | None = None
    unrecoverable: bool = False
    metadata: bytes = b""
    launch_id: str = ""
    mark: bytes = b""
    group_size: int = 1

    def __post_init__(self) -> None:
        checks.name(self.job, "the job's name")
        checks.task_id(self.task_id)
        if len(self.nonce) != NONCE_BYTES:
            raise checks.Invalid(f"the nonce has {len(self.nonce)} bytes; send {NONCE_BYTES}")
        checks.text(self.job_uid, "job_uid")
        checks.count(self.num_tasks, "num_tasks", "MAX_TASKS", lowest=1)
        checks.count(self.min_tasks, "min_tasks", "MAX_TASKS", lowest=1)
        checks.count(self.max_tasks, "max_tasks", "MAX_TASKS", lowest=1)
        checks.count(self.group_size, "group_size", "MAX_TASKS", lowest=1)
        remedy = "store the data under a key"
        checks.within("MAX_METADATA_BYTES", len(self.metadata), "metadata's size in bytes", remedy)
        checks.text(self.launch_id, "launch_id")


@value
class Call:
    id: int
    request: Request
    acks: tuple[int, ...] = ()
    waited: float = 0.0

    def __post_init__(self) -> None:
        if self.id < 1:
            raise checks.Invalid("the call has no id; number calls from 1")
        if self.id > MAX_CALL_ID:
            raise checks.Invalid(f"the call's id is over {MAX_CALL_ID}; number calls from 1")
        if not 0 <= self.waited < math.inf:
            raise checks.Invalid(f"waited is {self.waited}; give finite seconds from 0 up")


@value
class Detach:
    pass


@value
class ClientFrame:
    slot: int
    body: Hello | Call | Detach


@value
class Done:
    pass


@value
class Error:
    code: ErrorCode
    message: str
    missing: TaskSet = NO_TASKS
    arrived: TaskSet = NO_TASKS
    waiting: dict[str, TaskSet] = field(default_factory=dict)


CLOSED = Error(ErrorCode.LEFT, "this client's block has been left; connect again")
"""What a client answers its own calls with once it has hung up."""


@value
class RoundStarted:
    number: int
    step: int
    members: TaskSet | None
    joined: TaskSet
    departed: TaskSet
    sole_source: int | None
    preempted: TaskSet
    rolled_back_from: int | None
    metadata: dict[int, bytes]


@value
class StepStale:
    round: int


@value
class Released:
    members: TaskSet | None
    departed: TaskSet
    objected: TaskSet
    payloads: dict[int, bytes]
    replayed: bool = False


@value
class Survivors:
    tasks: TaskSet


@value
class KeyValues:
    items: dict[str, bytes]


Answer = Error | Done | RoundStarted | StepStale | Released | Survivors | KeyValues | JobStatus


@value
class Relayed:
    host: str
    encrypted: bool
    heartbeat_timeout: float


@value
class Welcome:
    job_uid: str
    incarnation: int
    revision: int = REVISION
    relayed: Relayed | None = None
    group_size: int = 1


@value
class Goodbye:
    error: Error


ServerBody = Welcome | Goodbye | Answer


@value
class ServerFrame:
    slots: tuple[int, ...]
    call_ids: tuple[int, ...]
    body: ServerBody
    mark: bytes = b""


BULK_FIELDS: dict[type, str] = {Released: "payloads", RoundStarted: "metadata", KeyValues: "items"}
"""The maps in answers that clients fill, and that can be large."""


def bulk_bytes(body: object) -> int:
    """Roughly the size of what clients have put in it."""
    if (name := BULK_FIELDS.get(type(body))) is None or not (items := getattr(body, name)):
        return 0
    keys = sum(map(len, items)) if isinstance(body, KeyValues) else 0
    return keys + sum(map(len, items.values()))
