from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ErrorCode(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ERROR_CODE_UNKNOWN: _ClassVar[ErrorCode]
    ERROR_CODE_UNSYNCED: _ClassVar[ErrorCode]
    ERROR_CODE_BARRIER_TIMEOUT: _ClassVar[ErrorCode]
    ERROR_CODE_BARRIER_MISMATCH: _ClassVar[ErrorCode]
    ERROR_CODE_SUPERSEDED: _ClassVar[ErrorCode]
    ERROR_CODE_PREEMPTED: _ClassVar[ErrorCode]
    ERROR_CODE_JOB_FINISHED: _ClassVar[ErrorCode]
    ERROR_CODE_JOB_FAILED: _ClassVar[ErrorCode]
    ERROR_CODE_KEY_EXISTS: _ClassVar[ErrorCode]
    ERROR_CODE_KEY_TIMEOUT: _ClassVar[ErrorCode]
    ERROR_CODE_INVALID_REQUEST: _ClassVar[ErrorCode]
    ERROR_CODE_ACCESS_DENIED: _ClassVar[ErrorCode]
    ERROR_CODE_UNAVAILABLE: _ClassVar[ErrorCode]
    ERROR_CODE_CANCELLED: _ClassVar[ErrorCode]
    ERROR_CODE_LEFT: _ClassVar[ErrorCode]

class OnTimeout(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ON_TIMEOUT_FAIL: _ClassVar[OnTimeout]
    ON_TIMEOUT_EXCLUDE: _ClassVar[OnTimeout]

class LeaveReason(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    LEAVE_REASON_UNSPECIFIED: _ClassVar[LeaveReason]
    LEAVE_REASON_DONE: _ClassVar[LeaveReason]
    LEAVE_REASON_PREEMPTED: _ClassVar[LeaveReason]
    LEAVE_REASON_FAILED: _ClassVar[LeaveReason]
ERROR_CODE_UNKNOWN: ErrorCode
ERROR_CODE_UNSYNCED: ErrorCode
ERROR_CODE_BARRIER_TIMEOUT: ErrorCode
ERROR_CODE_BARRIER_MISMATCH: ErrorCode
ERROR_CODE_SUPERSEDED: ErrorCode
ERROR_CODE_PREEMPTED: ErrorCode
ERROR_CODE_JOB_FINISHED: ErrorCode
ERROR_CODE_JOB_FAILED: ErrorCode
ERROR_CODE_KEY_EXISTS: ErrorCode
ERROR_CODE_KEY_TIMEOUT: ErrorCode
ERROR_CODE_INVALID_REQUEST: ErrorCode
ERROR_CODE_ACCESS_DENIED: ErrorCode
ERROR_CODE_UNAVAILABLE: ErrorCode
ERROR_CODE_CANCELLED: ErrorCode
ERROR_CODE_LEFT: ErrorCode
ON_TIMEOUT_FAIL: OnTimeout
ON_TIMEOUT_EXCLUDE: OnTimeout
LEAVE_REASON_UNSPECIFIED: LeaveReason
LEAVE_REASON_DONE: LeaveReason
LEAVE_REASON_PREEMPTED: LeaveReason
LEAVE_REASON_FAILED: LeaveReason

class TaskSet(_message.Message):
    __slots__ = ("bounds",)
    BOUNDS_FIELD_NUMBER: _ClassVar[int]
    bounds: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, bounds: _Optional[_Iterable[int]] = ...) -> None: ...

class ClientBatch(_message.Message):
    __slots__ = ("frames",)
    FRAMES_FIELD_NUMBER: _ClassVar[int]
    frames: _containers.RepeatedCompositeFieldContainer[ClientFrame]
    def __init__(self, frames: _Optional[_Iterable[_Union[ClientFrame, _Mapping]]] = ...) -> None: ...

class ClientFrame(_message.Message):
    __slots__ = ("slot", "hello", "call", "detach")
    SLOT_FIELD_NUMBER: _ClassVar[int]
    HELLO_FIELD_NUMBER: _ClassVar[int]
    CALL_FIELD_NUMBER: _ClassVar[int]
    DETACH_FIELD_NUMBER: _ClassVar[int]
    slot: int
    hello: Hello
    call: Call
    detach: Detach
    def __init__(self, slot: _Optional[int] = ..., hello: _Optional[_Union[Hello, _Mapping]] = ..., call: _Optional[_Union[Call, _Mapping]] = ..., detach: _Optional[_Union[Detach, _Mapping]] = ...) -> None: ...

class ServerBatch(_message.Message):
    __slots__ = ("frames",)
    FRAMES_FIELD_NUMBER: _ClassVar[int]
    frames: _containers.RepeatedCompositeFieldContainer[ServerFrame]
    def __init__(self, frames: _Optional[_Iterable[_Union[ServerFrame, _Mapping]]] = ...) -> None: ...

class ServerFrame(_message.Message):
    __slots__ = ("slots", "call_ids", "welcome", "goodbye", "error", "done", "round_started", "step_stale", "released", "survivors", "key_values", "job_status", "mark")
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    CALL_IDS_FIELD_NUMBER: _ClassVar[int]
    WELCOME_FIELD_NUMBER: _ClassVar[int]
    GOODBYE_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    DONE_FIELD_NUMBER: _ClassVar[int]
    ROUND_STARTED_FIELD_NUMBER: _ClassVar[int]
    STEP_STALE_FIELD_NUMBER: _ClassVar[int]
    RELEASED_FIELD_NUMBER: _ClassVar[int]
    SURVIVORS_FIELD_NUMBER: _ClassVar[int]
    KEY_VALUES_FIELD_NUMBER: _ClassVar[int]
    JOB_STATUS_FIELD_NUMBER: _ClassVar[int]
    MARK_FIELD_NUMBER: _ClassVar[int]
    slots: _containers.RepeatedScalarFieldContainer[int]
    call_ids: _containers.RepeatedScalarFieldContainer[int]
    welcome: Welcome
    goodbye: Goodbye
    error: Error
    done: Done
    round_started: RoundStarted
    step_stale: StepStale
    released: Released
    survivors: Survivors
    key_values: KeyValues
    job_status: JobStatus
    mark: bytes
    def __init__(self, slots: _Optional[_Iterable[int]] = ..., call_ids: _Optional[_Iterable[int]] = ..., welcome: _Optional[_Union[Welcome, _Mapping]] = ..., goodbye: _Optional[_Union[Goodbye, _Mapping]] = ..., error: _Optional[_Union[Error, _Mapping]] = ..., done: _Optional[_Union[Done, _Mapping]] = ..., round_started: _Optional[_Union[RoundStarted, _Mapping]] = ..., step_stale: _Optional[_Union[StepStale, _Mapping]] = ..., released: _Optional[_Union[Released, _Mapping]] = ..., survivors: _Optional[_Union[Survivors, _Mapping]] = ..., key_values: _Optional[_Union[KeyValues, _Mapping]] = ..., job_status: _Optional[_Union[JobStatus, _Mapping]] = ..., mark: _Optional[bytes] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("job", "task_id", "nonce", "attempt", "job_uid", "open_calls", "num_tasks", "min_tasks", "max_tasks", "unrecoverable", "metadata", "launch_id", "mark", "group_size")
    JOB_FIELD_NUMBER: _ClassVar[int]
    TASK_ID_FIELD_NUMBER: _ClassVar[int]
    NONCE_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    JOB_UID_FIELD_NUMBER: _ClassVar[int]
    OPEN_CALLS_FIELD_NUMBER: _ClassVar[int]
    NUM_TASKS_FIELD_NUMBER: _ClassVar[int]
    MIN_TASKS_FIELD_NUMBER: _ClassVar[int]
    MAX_TASKS_FIELD_NUMBER: _ClassVar[int]
    UNRECOVERABLE_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    LAUNCH_ID_FIELD_NUMBER: _ClassVar[int]
    MARK_FIELD_NUMBER: _ClassVar[int]
    GROUP_SIZE_FIELD_NUMBER: _ClassVar[int]
    job: str
    task_id: int
    nonce: bytes
    attempt: int
    job_uid: str
    open_calls: _containers.RepeatedScalarFieldContainer[int]
    num_tasks: int
    min_tasks: int
    max_tasks: int
    unrecoverable: bool
    metadata: bytes
    launch_id: str
    mark: bytes
    group_size: int
    def __init__(self, job: _Optional[str] = ..., task_id: _Optional[int] = ..., nonce: _Optional[bytes] = ..., attempt: _Optional[int] = ..., job_uid: _Optional[str] = ..., open_calls: _Optional[_Iterable[int]] = ..., num_tasks: _Optional[int] = ..., min_tasks: _Optional[int] = ..., max_tasks: _Optional[int] = ..., unrecoverable: bool = ..., metadata: _Optional[bytes] = ..., launch_id: _Optional[str] = ..., mark: _Optional[bytes] = ..., group_size: _Optional[int] = ...) -> None: ...

class Welcome(_message.Message):
    __slots__ = ("job_uid", "incarnation", "revision", "relayed", "group_size")
    JOB_UID_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    RELAYED_FIELD_NUMBER: _ClassVar[int]
    GROUP_SIZE_FIELD_NUMBER: _ClassVar[int]
    job_uid: str
    incarnation: int
    revision: int
    relayed: Relayed
    group_size: int
    def __init__(self, job_uid: _Optional[str] = ..., incarnation: _Optional[int] = ..., revision: _Optional[int] = ..., relayed: _Optional[_Union[Relayed, _Mapping]] = ..., group_size: _Optional[int] = ...) -> None: ...

class Relayed(_message.Message):
    __slots__ = ("host", "encrypted", "heartbeat_timeout")
    HOST_FIELD_NUMBER: _ClassVar[int]
    ENCRYPTED_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    host: str
    encrypted: bool
    heartbeat_timeout: float
    def __init__(self, host: _Optional[str] = ..., encrypted: bool = ..., heartbeat_timeout: _Optional[float] = ...) -> None: ...

class Goodbye(_message.Message):
    __slots__ = ("error",)
    ERROR_FIELD_NUMBER: _ClassVar[int]
    error: Error
    def __init__(self, error: _Optional[_Union[Error, _Mapping]] = ...) -> None: ...

class Detach(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Call(_message.Message):
    __slots__ = ("id", "acks", "waited", "begin_loop", "barrier", "setup_barrier", "side_barrier", "wait_departure", "drop_out", "cancel", "notify_preemption", "abort", "wait_finished", "leave", "set_key", "get_key", "list_keys", "delete_key", "increment_key", "report", "get_status")
    ID_FIELD_NUMBER: _ClassVar[int]
    ACKS_FIELD_NUMBER: _ClassVar[int]
    WAITED_FIELD_NUMBER: _ClassVar[int]
    BEGIN_LOOP_FIELD_NUMBER: _ClassVar[int]
    BARRIER_FIELD_NUMBER: _ClassVar[int]
    SETUP_BARRIER_FIELD_NUMBER: _ClassVar[int]
    SIDE_BARRIER_FIELD_NUMBER: _ClassVar[int]
    WAIT_DEPARTURE_FIELD_NUMBER: _ClassVar[int]
    DROP_OUT_FIELD_NUMBER: _ClassVar[int]
    CANCEL_FIELD_NUMBER: _ClassVar[int]
    NOTIFY_PREEMPTION_FIELD_NUMBER: _ClassVar[int]
    ABORT_FIELD_NUMBER: _ClassVar[int]
    WAIT_FINISHED_FIELD_NUMBER: _ClassVar[int]
    LEAVE_FIELD_NUMBER: _ClassVar[int]
    SET_KEY_FIELD_NUMBER: _ClassVar[int]
    GET_KEY_FIELD_NUMBER: _ClassVar[int]
    LIST_KEYS_FIELD_NUMBER: _ClassVar[int]
    DELETE_KEY_FIELD_NUMBER: _ClassVar[int]
    INCREMENT_KEY_FIELD_NUMBER: _ClassVar[int]
    REPORT_FIELD_NUMBER: _ClassVar[int]
    GET_STATUS_FIELD_NUMBER: _ClassVar[int]
    id: int
    acks: _containers.RepeatedScalarFieldContainer[int]
    waited: float
    begin_loop: BeginLoop
    barrier: Barrier
    setup_barrier: SetupBarrier
    side_barrier: SideBarrier
    wait_departure: WaitDeparture
    drop_out: DropOut
    cancel: Cancel
    notify_preemption: NotifyPreemption
    abort: Abort
    wait_finished: WaitFinished
    leave: Leave
    set_key: SetKey
    get_key: GetKey
    list_keys: ListKeys
    delete_key: DeleteKey
    increment_key: IncrementKey
    report: Report
    get_status: GetStatus
    def __init__(self, id: _Optional[int] = ..., acks: _Optional[_Iterable[int]] = ..., waited: _Optional[float] = ..., begin_loop: _Optional[_Union[BeginLoop, _Mapping]] = ..., barrier: _Optional[_Union[Barrier, _Mapping]] = ..., setup_barrier: _Optional[_Union[SetupBarrier, _Mapping]] = ..., side_barrier: _Optional[_Union[SideBarrier, _Mapping]] = ..., wait_departure: _Optional[_Union[WaitDeparture, _Mapping]] = ..., drop_out: _Optional[_Union[DropOut, _Mapping]] = ..., cancel: _Optional[_Union[Cancel, _Mapping]] = ..., notify_preemption: _Optional[_Union[NotifyPreemption, _Mapping]] = ..., abort: _Optional[_Union[Abort, _Mapping]] = ..., wait_finished: _Optional[_Union[WaitFinished, _Mapping]] = ..., leave: _Optional[_Union[Leave, _Mapping]] = ..., set_key: _Optional[_Union[SetKey, _Mapping]] = ..., get_key: _Optional[_Union[GetKey, _Mapping]] = ..., list_keys: _Optional[_Union[ListKeys, _Mapping]] = ..., delete_key: _Optional[_Union[DeleteKey, _Mapping]] = ..., increment_key: _Optional[_Union[IncrementKey, _Mapping]] = ..., report: _Optional[_Union[Report, _Mapping]] = ..., get_status: _Optional[_Union[GetStatus, _Mapping]] = ...) -> None: ...

class Done(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Error(_message.Message):
    __slots__ = ("code", "message", "missing", "arrived", "waiting")
    class WaitingEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: TaskSet
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[TaskSet, _Mapping]] = ...) -> None: ...
    CODE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    MISSING_FIELD_NUMBER: _ClassVar[int]
    ARRIVED_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    code: ErrorCode
    message: str
    missing: TaskSet
    arrived: TaskSet
    waiting: _containers.MessageMap[str, TaskSet]
    def __init__(self, code: _Optional[_Union[ErrorCode, str]] = ..., message: _Optional[str] = ..., missing: _Optional[_Union[TaskSet, _Mapping]] = ..., arrived: _Optional[_Union[TaskSet, _Mapping]] = ..., waiting: _Optional[_Mapping[str, TaskSet]] = ...) -> None: ...

class BeginLoop(_message.Message):
    __slots__ = ("step", "timeout", "on_timeout", "quorum_timeout", "step_read_after_round")
    STEP_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    ON_TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    QUORUM_TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    STEP_READ_AFTER_ROUND_FIELD_NUMBER: _ClassVar[int]
    step: int
    timeout: float
    on_timeout: OnTimeout
    quorum_timeout: float
    step_read_after_round: int
    def __init__(self, step: _Optional[int] = ..., timeout: _Optional[float] = ..., on_timeout: _Optional[_Union[OnTimeout, str]] = ..., quorum_timeout: _Optional[float] = ..., step_read_after_round: _Optional[int] = ...) -> None: ...

class StepStale(_message.Message):
    __slots__ = ("round",)
    ROUND_FIELD_NUMBER: _ClassVar[int]
    round: int
    def __init__(self, round: _Optional[int] = ...) -> None: ...

class RoundStarted(_message.Message):
    __slots__ = ("number", "step", "members", "joined", "departed", "sole_source", "preempted", "rolled_back_from", "metadata")
    class MetadataEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: bytes
        def __init__(self, key: _Optional[int] = ..., value: _Optional[bytes] = ...) -> None: ...
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    JOINED_FIELD_NUMBER: _ClassVar[int]
    DEPARTED_FIELD_NUMBER: _ClassVar[int]
    SOLE_SOURCE_FIELD_NUMBER: _ClassVar[int]
    PREEMPTED_FIELD_NUMBER: _ClassVar[int]
    ROLLED_BACK_FROM_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    number: int
    step: int
    members: TaskSet
    joined: TaskSet
    departed: TaskSet
    sole_source: int
    preempted: TaskSet
    rolled_back_from: int
    metadata: _containers.ScalarMap[int, bytes]
    def __init__(self, number: _Optional[int] = ..., step: _Optional[int] = ..., members: _Optional[_Union[TaskSet, _Mapping]] = ..., joined: _Optional[_Union[TaskSet, _Mapping]] = ..., departed: _Optional[_Union[TaskSet, _Mapping]] = ..., sole_source: _Optional[int] = ..., preempted: _Optional[_Union[TaskSet, _Mapping]] = ..., rolled_back_from: _Optional[int] = ..., metadata: _Optional[_Mapping[int, bytes]] = ...) -> None: ...

class Barrier(_message.Message):
    __slots__ = ("round", "name", "tasks", "votes_no", "payload", "timeout", "on_timeout", "begin_loop", "step_unless_ok")
    ROUND_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    TASKS_FIELD_NUMBER: _ClassVar[int]
    VOTES_NO_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    ON_TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    BEGIN_LOOP_FIELD_NUMBER: _ClassVar[int]
    STEP_UNLESS_OK_FIELD_NUMBER: _ClassVar[int]
    round: int
    name: str
    tasks: TaskSet
    votes_no: bool
    payload: bytes
    timeout: float
    on_timeout: OnTimeout
    begin_loop: BeginLoop
    step_unless_ok: int
    def __init__(self, round: _Optional[int] = ..., name: _Optional[str] = ..., tasks: _Optional[_Union[TaskSet, _Mapping]] = ..., votes_no: bool = ..., payload: _Optional[bytes] = ..., timeout: _Optional[float] = ..., on_timeout: _Optional[_Union[OnTimeout, str]] = ..., begin_loop: _Optional[_Union[BeginLoop, _Mapping]] = ..., step_unless_ok: _Optional[int] = ...) -> None: ...

class SetupBarrier(_message.Message):
    __slots__ = ("name", "tasks", "occurrence", "votes_no", "payload", "timeout")
    NAME_FIELD_NUMBER: _ClassVar[int]
    TASKS_FIELD_NUMBER: _ClassVar[int]
    OCCURRENCE_FIELD_NUMBER: _ClassVar[int]
    VOTES_NO_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    name: str
    tasks: TaskSet
    occurrence: int
    votes_no: bool
    payload: bytes
    timeout: float
    def __init__(self, name: _Optional[str] = ..., tasks: _Optional[_Union[TaskSet, _Mapping]] = ..., occurrence: _Optional[int] = ..., votes_no: bool = ..., payload: _Optional[bytes] = ..., timeout: _Optional[float] = ...) -> None: ...

class SideBarrier(_message.Message):
    __slots__ = ("round", "name", "votes_no", "payload", "timeout")
    ROUND_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    VOTES_NO_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    round: int
    name: str
    votes_no: bool
    payload: bytes
    timeout: float
    def __init__(self, round: _Optional[int] = ..., name: _Optional[str] = ..., votes_no: bool = ..., payload: _Optional[bytes] = ..., timeout: _Optional[float] = ...) -> None: ...

class Released(_message.Message):
    __slots__ = ("members", "departed", "objected", "payloads", "replayed")
    class PayloadsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: bytes
        def __init__(self, key: _Optional[int] = ..., value: _Optional[bytes] = ...) -> None: ...
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    DEPARTED_FIELD_NUMBER: _ClassVar[int]
    OBJECTED_FIELD_NUMBER: _ClassVar[int]
    PAYLOADS_FIELD_NUMBER: _ClassVar[int]
    REPLAYED_FIELD_NUMBER: _ClassVar[int]
    members: TaskSet
    departed: TaskSet
    objected: TaskSet
    payloads: _containers.ScalarMap[int, bytes]
    replayed: bool
    def __init__(self, members: _Optional[_Union[TaskSet, _Mapping]] = ..., departed: _Optional[_Union[TaskSet, _Mapping]] = ..., objected: _Optional[_Union[TaskSet, _Mapping]] = ..., payloads: _Optional[_Mapping[int, bytes]] = ..., replayed: bool = ...) -> None: ...

class WaitDeparture(_message.Message):
    __slots__ = ("round", "world_size")
    ROUND_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    round: int
    world_size: int
    def __init__(self, round: _Optional[int] = ..., world_size: _Optional[int] = ...) -> None: ...

class Survivors(_message.Message):
    __slots__ = ("tasks",)
    TASKS_FIELD_NUMBER: _ClassVar[int]
    tasks: TaskSet
    def __init__(self, tasks: _Optional[_Union[TaskSet, _Mapping]] = ...) -> None: ...

class DropOut(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Cancel(_message.Message):
    __slots__ = ("call_id", "drop_out")
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    DROP_OUT_FIELD_NUMBER: _ClassVar[int]
    call_id: int
    drop_out: bool
    def __init__(self, call_id: _Optional[int] = ..., drop_out: bool = ...) -> None: ...

class NotifyPreemption(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Abort(_message.Message):
    __slots__ = ("reason",)
    REASON_FIELD_NUMBER: _ClassVar[int]
    reason: str
    def __init__(self, reason: _Optional[str] = ...) -> None: ...

class WaitFinished(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Leave(_message.Message):
    __slots__ = ("reason", "error", "last_round")
    REASON_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    LAST_ROUND_FIELD_NUMBER: _ClassVar[int]
    reason: LeaveReason
    error: str
    last_round: int
    def __init__(self, reason: _Optional[_Union[LeaveReason, str]] = ..., error: _Optional[str] = ..., last_round: _Optional[int] = ...) -> None: ...

class SetKey(_message.Message):
    __slots__ = ("key", "value", "overwrite")
    KEY_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    OVERWRITE_FIELD_NUMBER: _ClassVar[int]
    key: str
    value: bytes
    overwrite: bool
    def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ..., overwrite: bool = ...) -> None: ...

class GetKey(_message.Message):
    __slots__ = ("key", "wait", "timeout")
    KEY_FIELD_NUMBER: _ClassVar[int]
    WAIT_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    key: str
    wait: bool
    timeout: float
    def __init__(self, key: _Optional[str] = ..., wait: bool = ..., timeout: _Optional[float] = ...) -> None: ...

class ListKeys(_message.Message):
    __slots__ = ("prefix",)
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    prefix: str
    def __init__(self, prefix: _Optional[str] = ...) -> None: ...

class DeleteKey(_message.Message):
    __slots__ = ("key",)
    KEY_FIELD_NUMBER: _ClassVar[int]
    key: str
    def __init__(self, key: _Optional[str] = ...) -> None: ...

class IncrementKey(_message.Message):
    __slots__ = ("key", "by")
    KEY_FIELD_NUMBER: _ClassVar[int]
    BY_FIELD_NUMBER: _ClassVar[int]
    key: str
    by: int
    def __init__(self, key: _Optional[str] = ..., by: _Optional[int] = ...) -> None: ...

class KeyValues(_message.Message):
    __slots__ = ("items",)
    class ItemsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    items: _containers.ScalarMap[str, bytes]
    def __init__(self, items: _Optional[_Mapping[str, bytes]] = ...) -> None: ...

class Sample(_message.Message):
    __slots__ = ("step", "metrics")
    class MetricsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    STEP_FIELD_NUMBER: _ClassVar[int]
    METRICS_FIELD_NUMBER: _ClassVar[int]
    step: int
    metrics: _containers.ScalarMap[str, float]
    def __init__(self, step: _Optional[int] = ..., metrics: _Optional[_Mapping[str, float]] = ...) -> None: ...

class Report(_message.Message):
    __slots__ = ("samples",)
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    samples: _containers.RepeatedCompositeFieldContainer[Sample]
    def __init__(self, samples: _Optional[_Iterable[_Union[Sample, _Mapping]]] = ...) -> None: ...

class GetStatus(_message.Message):
    __slots__ = ("brief",)
    BRIEF_FIELD_NUMBER: _ClassVar[int]
    brief: bool
    def __init__(self, brief: bool = ...) -> None: ...

class JobStatus(_message.Message):
    __slots__ = ("name", "state", "reason", "num_tasks", "min_tasks", "max_tasks", "round", "step", "synced", "group_size", "tasks", "observers", "waits", "metrics")
    class TasksEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: TaskStatus
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[TaskStatus, _Mapping]] = ...) -> None: ...
    class MetricsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: MetricSummary
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[MetricSummary, _Mapping]] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    NUM_TASKS_FIELD_NUMBER: _ClassVar[int]
    MIN_TASKS_FIELD_NUMBER: _ClassVar[int]
    MAX_TASKS_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    SYNCED_FIELD_NUMBER: _ClassVar[int]
    GROUP_SIZE_FIELD_NUMBER: _ClassVar[int]
    TASKS_FIELD_NUMBER: _ClassVar[int]
    OBSERVERS_FIELD_NUMBER: _ClassVar[int]
    WAITS_FIELD_NUMBER: _ClassVar[int]
    METRICS_FIELD_NUMBER: _ClassVar[int]
    name: str
    state: str
    reason: str
    num_tasks: int
    min_tasks: int
    max_tasks: int
    round: int
    step: int
    synced: int
    group_size: int
    tasks: _containers.MessageMap[int, TaskStatus]
    observers: _containers.RepeatedCompositeFieldContainer[TaskStatus]
    waits: _containers.RepeatedScalarFieldContainer[str]
    metrics: _containers.MessageMap[str, MetricSummary]
    def __init__(self, name: _Optional[str] = ..., state: _Optional[str] = ..., reason: _Optional[str] = ..., num_tasks: _Optional[int] = ..., min_tasks: _Optional[int] = ..., max_tasks: _Optional[int] = ..., round: _Optional[int] = ..., step: _Optional[int] = ..., synced: _Optional[int] = ..., group_size: _Optional[int] = ..., tasks: _Optional[_Mapping[int, TaskStatus]] = ..., observers: _Optional[_Iterable[_Union[TaskStatus, _Mapping]]] = ..., waits: _Optional[_Iterable[str]] = ..., metrics: _Optional[_Mapping[str, MetricSummary]] = ...) -> None: ...

class TaskStatus(_message.Message):
    __slots__ = ("state", "incarnation", "reconnecting", "has_preemption_notice", "waiting_at", "waiting_seconds", "last_error", "step", "metrics", "history", "holding_up", "lateness_seconds", "role", "joining", "steps_behind")
    class MetricsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    STATE_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    RECONNECTING_FIELD_NUMBER: _ClassVar[int]
    HAS_PREEMPTION_NOTICE_FIELD_NUMBER: _ClassVar[int]
    WAITING_AT_FIELD_NUMBER: _ClassVar[int]
    WAITING_SECONDS_FIELD_NUMBER: _ClassVar[int]
    LAST_ERROR_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    METRICS_FIELD_NUMBER: _ClassVar[int]
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    HOLDING_UP_FIELD_NUMBER: _ClassVar[int]
    LATENESS_SECONDS_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    JOINING_FIELD_NUMBER: _ClassVar[int]
    STEPS_BEHIND_FIELD_NUMBER: _ClassVar[int]
    state: str
    incarnation: int
    reconnecting: bool
    has_preemption_notice: bool
    waiting_at: str
    waiting_seconds: float
    last_error: str
    step: int
    metrics: _containers.ScalarMap[str, float]
    history: _containers.RepeatedCompositeFieldContainer[Sample]
    holding_up: str
    lateness_seconds: float
    role: str
    joining: str
    steps_behind: int
    def __init__(self, state: _Optional[str] = ..., incarnation: _Optional[int] = ..., reconnecting: bool = ..., has_preemption_notice: bool = ..., waiting_at: _Optional[str] = ..., waiting_seconds: _Optional[float] = ..., last_error: _Optional[str] = ..., step: _Optional[int] = ..., metrics: _Optional[_Mapping[str, float]] = ..., history: _Optional[_Iterable[_Union[Sample, _Mapping]]] = ..., holding_up: _Optional[str] = ..., lateness_seconds: _Optional[float] = ..., role: _Optional[str] = ..., joining: _Optional[str] = ..., steps_behind: _Optional[int] = ...) -> None: ...

class MetricSummary(_message.Message):
    __slots__ = ("mean", "min", "max", "count")
    MEAN_FIELD_NUMBER: _ClassVar[int]
    MIN_FIELD_NUMBER: _ClassVar[int]
    MAX_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    mean: float
    min: float
    max: float
    count: int
    def __init__(self, mean: _Optional[float] = ..., min: _Optional[float] = ..., max: _Optional[float] = ..., count: _Optional[int] = ...) -> None: ...

class ListJobsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class JobList(_message.Message):
    __slots__ = ("jobs",)
    JOBS_FIELD_NUMBER: _ClassVar[int]
    jobs: _containers.RepeatedCompositeFieldContainer[JobStatus]
    def __init__(self, jobs: _Optional[_Iterable[_Union[JobStatus, _Mapping]]] = ...) -> None: ...

class GetJobRequest(_message.Message):
    __slots__ = ("job",)
    JOB_FIELD_NUMBER: _ClassVar[int]
    job: str
    def __init__(self, job: _Optional[str] = ...) -> None: ...

class ExcludeTaskRequest(_message.Message):
    __slots__ = ("job", "task_id")
    JOB_FIELD_NUMBER: _ClassVar[int]
    TASK_ID_FIELD_NUMBER: _ClassVar[int]
    job: str
    task_id: int
    def __init__(self, job: _Optional[str] = ..., task_id: _Optional[int] = ...) -> None: ...

class AbortJobRequest(_message.Message):
    __slots__ = ("job", "reason")
    JOB_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    job: str
    reason: str
    def __init__(self, job: _Optional[str] = ..., reason: _Optional[str] = ...) -> None: ...

class DeleteJobRequest(_message.Message):
    __slots__ = ("job",)
    JOB_FIELD_NUMBER: _ClassVar[int]
    job: str
    def __init__(self, job: _Optional[str] = ...) -> None: ...

class ReportExitRequest(_message.Message):
    __slots__ = ("job", "task_id", "launch_id", "cause")
    JOB_FIELD_NUMBER: _ClassVar[int]
    TASK_ID_FIELD_NUMBER: _ClassVar[int]
    LAUNCH_ID_FIELD_NUMBER: _ClassVar[int]
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    job: str
    task_id: int
    launch_id: str
    cause: str
    def __init__(self, job: _Optional[str] = ..., task_id: _Optional[int] = ..., launch_id: _Optional[str] = ..., cause: _Optional[str] = ...) -> None: ...

class ExitOutcome(_message.Message):
    __slots__ = ("job_state", "task_state", "advanced", "had_notice")
    JOB_STATE_FIELD_NUMBER: _ClassVar[int]
    TASK_STATE_FIELD_NUMBER: _ClassVar[int]
    ADVANCED_FIELD_NUMBER: _ClassVar[int]
    HAD_NOTICE_FIELD_NUMBER: _ClassVar[int]
    job_state: str
    task_state: str
    advanced: bool
    had_notice: bool
    def __init__(self, job_state: _Optional[str] = ..., task_state: _Optional[str] = ..., advanced: bool = ..., had_notice: bool = ...) -> None: ...

class CheckInRequest(_message.Message):
    __slots__ = ("job", "tasks", "hold", "more")
    JOB_FIELD_NUMBER: _ClassVar[int]
    TASKS_FIELD_NUMBER: _ClassVar[int]
    HOLD_FIELD_NUMBER: _ClassVar[int]
    MORE_FIELD_NUMBER: _ClassVar[int]
    job: str
    tasks: TaskSet
    hold: float
    more: int
    def __init__(self, job: _Optional[str] = ..., tasks: _Optional[_Union[TaskSet, _Mapping]] = ..., hold: _Optional[float] = ..., more: _Optional[int] = ...) -> None: ...

class CheckInReply(_message.Message):
    __slots__ = ("job", "absences", "granted")
    class AbsencesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: Absence
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[Absence, _Mapping]] = ...) -> None: ...
    JOB_FIELD_NUMBER: _ClassVar[int]
    ABSENCES_FIELD_NUMBER: _ClassVar[int]
    GRANTED_FIELD_NUMBER: _ClassVar[int]
    job: JobStatus
    absences: _containers.MessageMap[int, Absence]
    granted: TaskSet
    def __init__(self, job: _Optional[_Union[JobStatus, _Mapping]] = ..., absences: _Optional[_Mapping[int, Absence]] = ..., granted: _Optional[_Union[TaskSet, _Mapping]] = ...) -> None: ...

class Absence(_message.Message):
    __slots__ = ("kind", "launch_id", "seconds")
    KIND_FIELD_NUMBER: _ClassVar[int]
    LAUNCH_ID_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    kind: str
    launch_id: str
    seconds: float
    def __init__(self, kind: _Optional[str] = ..., launch_id: _Optional[str] = ..., seconds: _Optional[float] = ...) -> None: ...

class GetTimeoutsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Timeouts(_message.Message):
    __slots__ = ("heartbeat_timeout", "reconnect_grace", "relayed")
    HEARTBEAT_TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    RECONNECT_GRACE_FIELD_NUMBER: _ClassVar[int]
    RELAYED_FIELD_NUMBER: _ClassVar[int]
    heartbeat_timeout: float
    reconnect_grace: float
    relayed: bool
    def __init__(self, heartbeat_timeout: _Optional[float] = ..., reconnect_grace: _Optional[float] = ..., relayed: bool = ...) -> None: ...
