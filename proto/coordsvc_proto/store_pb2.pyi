from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Record(_message.Message):
    __slots__ = ("job", "span", "round", "client", "answer", "key", "setup", "side_arrival", "outcome", "told")
    JOB_FIELD_NUMBER: _ClassVar[int]
    SPAN_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    ANSWER_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    SETUP_FIELD_NUMBER: _ClassVar[int]
    SIDE_ARRIVAL_FIELD_NUMBER: _ClassVar[int]
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    TOLD_FIELD_NUMBER: _ClassVar[int]
    job: Job
    span: Span
    round: Round
    client: Client
    answer: Answer
    key: Key
    setup: Setup
    side_arrival: SideArrival
    outcome: Outcome
    told: Told
    def __init__(self, job: _Optional[_Union[Job, _Mapping]] = ..., span: _Optional[_Union[Span, _Mapping]] = ..., round: _Optional[_Union[Round, _Mapping]] = ..., client: _Optional[_Union[Client, _Mapping]] = ..., answer: _Optional[_Union[Answer, _Mapping]] = ..., key: _Optional[_Union[Key, _Mapping]] = ..., setup: _Optional[_Union[Setup, _Mapping]] = ..., side_arrival: _Optional[_Union[SideArrival, _Mapping]] = ..., outcome: _Optional[_Union[Outcome, _Mapping]] = ..., told: _Optional[_Union[Told, _Mapping]] = ...) -> None: ...

class Job(_message.Message):
    __slots__ = ("uid", "num_tasks", "min_tasks", "max_tasks", "observers_seen", "finished", "failure", "group_size")
    UID_FIELD_NUMBER: _ClassVar[int]
    NUM_TASKS_FIELD_NUMBER: _ClassVar[int]
    MIN_TASKS_FIELD_NUMBER: _ClassVar[int]
    MAX_TASKS_FIELD_NUMBER: _ClassVar[int]
    OBSERVERS_SEEN_FIELD_NUMBER: _ClassVar[int]
    FINISHED_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    GROUP_SIZE_FIELD_NUMBER: _ClassVar[int]
    uid: str
    num_tasks: int
    min_tasks: int
    max_tasks: int
    observers_seen: int
    finished: bool
    failure: str
    group_size: int
    def __init__(self, uid: _Optional[str] = ..., num_tasks: _Optional[int] = ..., min_tasks: _Optional[int] = ..., max_tasks: _Optional[int] = ..., observers_seen: _Optional[int] = ..., finished: bool = ..., failure: _Optional[str] = ..., group_size: _Optional[int] = ...) -> None: ...

class Span(_message.Message):
    __slots__ = ("instance", "first", "last")
    INSTANCE_FIELD_NUMBER: _ClassVar[int]
    FIRST_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    instance: str
    first: int
    last: int
    def __init__(self, instance: _Optional[str] = ..., first: _Optional[int] = ..., last: _Optional[int] = ...) -> None: ...

class Round(_message.Message):
    __slots__ = ("number", "step", "highest_step", "members", "member_done")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    HIGHEST_STEP_FIELD_NUMBER: _ClassVar[int]
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    MEMBER_DONE_FIELD_NUMBER: _ClassVar[int]
    number: int
    step: int
    highest_step: int
    members: _containers.RepeatedScalarFieldContainer[int]
    member_done: bool
    def __init__(self, number: _Optional[int] = ..., step: _Optional[int] = ..., highest_step: _Optional[int] = ..., members: _Optional[_Iterable[int]] = ..., member_done: bool = ...) -> None: ...

class Client(_message.Message):
    __slots__ = ("id", "incarnation", "nonce", "recoverable", "metadata", "launch_id", "replaced_nonces", "last_error", "presence", "synced_since", "admitting_call", "unsynced_because", "notified", "listed_as_preempted", "setups_passed", "void_before", "excluded", "deserted")
    ID_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    NONCE_FIELD_NUMBER: _ClassVar[int]
    RECOVERABLE_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    LAUNCH_ID_FIELD_NUMBER: _ClassVar[int]
    REPLACED_NONCES_FIELD_NUMBER: _ClassVar[int]
    LAST_ERROR_FIELD_NUMBER: _ClassVar[int]
    PRESENCE_FIELD_NUMBER: _ClassVar[int]
    SYNCED_SINCE_FIELD_NUMBER: _ClassVar[int]
    ADMITTING_CALL_FIELD_NUMBER: _ClassVar[int]
    UNSYNCED_BECAUSE_FIELD_NUMBER: _ClassVar[int]
    NOTIFIED_FIELD_NUMBER: _ClassVar[int]
    LISTED_AS_PREEMPTED_FIELD_NUMBER: _ClassVar[int]
    SETUPS_PASSED_FIELD_NUMBER: _ClassVar[int]
    VOID_BEFORE_FIELD_NUMBER: _ClassVar[int]
    EXCLUDED_FIELD_NUMBER: _ClassVar[int]
    DESERTED_FIELD_NUMBER: _ClassVar[int]
    id: int
    incarnation: int
    nonce: bytes
    recoverable: bool
    metadata: bytes
    launch_id: str
    replaced_nonces: _containers.RepeatedScalarFieldContainer[bytes]
    last_error: str
    presence: str
    synced_since: int
    admitting_call: int
    unsynced_because: str
    notified: bool
    listed_as_preempted: bool
    setups_passed: bytes
    void_before: int
    excluded: bool
    deserted: bool
    def __init__(self, id: _Optional[int] = ..., incarnation: _Optional[int] = ..., nonce: _Optional[bytes] = ..., recoverable: bool = ..., metadata: _Optional[bytes] = ..., launch_id: _Optional[str] = ..., replaced_nonces: _Optional[_Iterable[bytes]] = ..., last_error: _Optional[str] = ..., presence: _Optional[str] = ..., synced_since: _Optional[int] = ..., admitting_call: _Optional[int] = ..., unsynced_because: _Optional[str] = ..., notified: bool = ..., listed_as_preempted: bool = ..., setups_passed: _Optional[bytes] = ..., void_before: _Optional[int] = ..., excluded: bool = ..., deserted: bool = ...) -> None: ...

class Answer(_message.Message):
    __slots__ = ("id", "answer", "void_if_lost", "client_ids", "incarnations", "call_ids")
    ID_FIELD_NUMBER: _ClassVar[int]
    ANSWER_FIELD_NUMBER: _ClassVar[int]
    VOID_IF_LOST_FIELD_NUMBER: _ClassVar[int]
    CLIENT_IDS_FIELD_NUMBER: _ClassVar[int]
    INCARNATIONS_FIELD_NUMBER: _ClassVar[int]
    CALL_IDS_FIELD_NUMBER: _ClassVar[int]
    id: int
    answer: bytes
    void_if_lost: bool
    client_ids: _containers.RepeatedScalarFieldContainer[int]
    incarnations: _containers.RepeatedScalarFieldContainer[int]
    call_ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, id: _Optional[int] = ..., answer: _Optional[bytes] = ..., void_if_lost: bool = ..., client_ids: _Optional[_Iterable[int]] = ..., incarnations: _Optional[_Iterable[int]] = ..., call_ids: _Optional[_Iterable[int]] = ...) -> None: ...

class Key(_message.Message):
    __slots__ = ("key", "value")
    KEY_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    key: str
    value: bytes
    def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...

class Setup(_message.Message):
    __slots__ = ("index", "name", "tasks", "occurrence", "released")
    INDEX_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    TASKS_FIELD_NUMBER: _ClassVar[int]
    OCCURRENCE_FIELD_NUMBER: _ClassVar[int]
    RELEASED_FIELD_NUMBER: _ClassVar[int]
    index: int
    name: str
    tasks: _containers.RepeatedScalarFieldContainer[int]
    occurrence: int
    released: bytes
    def __init__(self, index: _Optional[int] = ..., name: _Optional[str] = ..., tasks: _Optional[_Iterable[int]] = ..., occurrence: _Optional[int] = ..., released: _Optional[bytes] = ...) -> None: ...

class SideArrival(_message.Message):
    __slots__ = ("task_id", "incarnation", "request", "waiting_call")
    TASK_ID_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    WAITING_CALL_FIELD_NUMBER: _ClassVar[int]
    task_id: int
    incarnation: int
    request: bytes
    waiting_call: int
    def __init__(self, task_id: _Optional[int] = ..., incarnation: _Optional[int] = ..., request: _Optional[bytes] = ..., waiting_call: _Optional[int] = ...) -> None: ...

class Outcome(_message.Message):
    __slots__ = ("kind", "id", "name", "round", "tasks", "answer", "owed_to")
    KIND_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    TASKS_FIELD_NUMBER: _ClassVar[int]
    ANSWER_FIELD_NUMBER: _ClassVar[int]
    OWED_TO_FIELD_NUMBER: _ClassVar[int]
    kind: str
    id: int
    name: str
    round: int
    tasks: _containers.RepeatedScalarFieldContainer[int]
    answer: bytes
    owed_to: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, kind: _Optional[str] = ..., id: _Optional[int] = ..., name: _Optional[str] = ..., round: _Optional[int] = ..., tasks: _Optional[_Iterable[int]] = ..., answer: _Optional[bytes] = ..., owed_to: _Optional[_Iterable[int]] = ...) -> None: ...

class Told(_message.Message):
    __slots__ = ("kind", "outcome_id", "task_id")
    KIND_FIELD_NUMBER: _ClassVar[int]
    OUTCOME_ID_FIELD_NUMBER: _ClassVar[int]
    TASK_ID_FIELD_NUMBER: _ClassVar[int]
    kind: str
    outcome_id: int
    task_id: int
    def __init__(self, kind: _Optional[str] = ..., outcome_id: _Optional[int] = ..., task_id: _Optional[int] = ...) -> None: ...

class Entry(_message.Message):
    __slots__ = ("forgotten_jobs", "erased", "rows")
    FORGOTTEN_JOBS_FIELD_NUMBER: _ClassVar[int]
    ERASED_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    forgotten_jobs: _containers.RepeatedScalarFieldContainer[str]
    erased: _containers.RepeatedScalarFieldContainer[str]
    rows: _containers.RepeatedCompositeFieldContainer[Row]
    def __init__(self, forgotten_jobs: _Optional[_Iterable[str]] = ..., erased: _Optional[_Iterable[str]] = ..., rows: _Optional[_Iterable[_Union[Row, _Mapping]]] = ...) -> None: ...

class Row(_message.Message):
    __slots__ = ("name", "data")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    name: str
    data: bytes
    def __init__(self, name: _Optional[str] = ..., data: _Optional[bytes] = ...) -> None: ...
