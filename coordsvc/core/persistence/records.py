"""What a store holds: all that a restarted coordinator needs, and nothing that a client resends.

Waits and arrivals are not stored (side barriers aside), because clients send them again.
"""

from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

from coordsvc_proto.messages import Answer, Error, Released, SideBarrier
from coordsvc_proto.taskset import NO_TASKS, TaskSet

RecordKey = tuple[str | int, ...]
"""The kind of record, then what tells it from the job's others of that kind."""
BarrierKey = tuple[str, TaskSet | None]
"""An in-round barrier's name and set."""
SideKey = tuple[int, str]
"""A side barrier's round and name."""
Topic = BarrierKey | SideKey
OutcomeKind = Literal["missed timeout", "side release"]


@dataclass(frozen=True, slots=True)
class Sizes:
    num_tasks: int = 0
    min_tasks: int = 0
    max_tasks: int = 0
    group_size: int = 1


@dataclass(frozen=True, slots=True)
class JobRecord:
    uid: str
    sizes: Sizes = Sizes()
    observers_seen: int = 0
    finished: bool = False
    failure: str | None = None


@dataclass(frozen=True, slots=True)
class RoundRecord:
    number: int = 0
    step: int = 0
    highest_step: int = 0
    members: TaskSet = NO_TASKS
    member_done: bool = False
    """Outlasts that member's restart: a worker may be killed between leaving and exiting."""


class Presence(StrEnum):
    PRESENT = "present"
    LOST = "lost"
    DONE = "done"
    LEFT = "left"
    FAILED = "failed"


@dataclass(slots=True, eq=False)
class ClientRecord:
    """The latest incarnation of a task, or an observer. The store gets copies."""

    id: int
    """The task id. Observers count down from -1."""
    incarnation: int
    nonce: bytes
    recoverable: bool
    metadata: bytes
    launch_id: str
    replaced_nonces: tuple[bytes, ...] = ()
    last_error: str | None = None
    presence: Presence = Presence.PRESENT
    synced_since: int | None = None
    """The round that admitted it, while it is synced."""
    admitting_call: int = 0
    """Tells a resent drop-out from before that admission from a new one."""
    unsynced_because: str = "it has not been admitted to a round"
    notified: bool = False
    listed_as_preempted: bool = False
    setups_passed: int = 0
    """A bit for the index of each set-up record."""
    void_before: int = 0
    """The client was lost after the answers below this id."""
    excluded: bool = False
    """It was put out of a round, and has made no call since."""
    deserted: bool = False
    """Another task of its group restarted during its latest absence."""


@dataclass(frozen=True, slots=True)
class AnswerRecord:
    """An answer that some of its recipients have yet to acknowledge."""

    id: int
    answer: Answer
    void_if_lost: bool
    """News of a round, which a lost client is out of, or a value, which it can read again."""
    recipients: tuple[tuple[int, int, int], ...]
    """Client id, incarnation and call id."""


@dataclass(frozen=True, slots=True)
class KeyRecord:
    key: str
    value: bytes


@dataclass(frozen=True, slots=True)
class SetupRecord:
    index: int
    name: str
    tasks: TaskSet | None
    occurrence: int
    released: Released


@dataclass(frozen=True, slots=True)
class SideArrivalRecord:
    task_id: int
    incarnation: int
    request: SideBarrier
    waiting_call: int | None


@dataclass(frozen=True, slots=True)
class OutcomeRecord:
    """How a use of a barrier ended, for tasks that were not waiting there."""

    kind: OutcomeKind
    id: int
    topic: Topic
    answer: Error | Released
    owed_to: TaskSet


@dataclass(frozen=True, slots=True)
class ToldRecord:
    """That outcome is no longer owed to this task."""

    kind: OutcomeKind
    outcome_id: int
    task_id: int


@dataclass(frozen=True, slots=True)
class SpanRecord:
    """The job's writes from `first` to `last` were made by this start of a coordinator."""

    instance: str
    first: int
    last: int


Record = (
    JobRecord
    | SpanRecord
    | RoundRecord
    | ClientRecord
    | AnswerRecord
    | KeyRecord
    | SetupRecord
    | SideArrivalRecord
    | OutcomeRecord
    | ToldRecord
)
