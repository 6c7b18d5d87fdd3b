"""The coordinator's view of one client, and of its calls."""

from dataclasses import dataclass, field, fields
from typing import Protocol

from coordsvc.core.events import Link
from coordsvc.core.jobs.reports import Reports
from coordsvc.core.persistence.records import AnswerRecord, ClientRecord, Presence
from coordsvc.core.timers import Timer
from coordsvc_proto.messages import Barrier, Error, ErrorCode

_STORED_FIELDS = [stored.name for stored in fields(ClientRecord)]


class Refusal(Exception):
    """Answers a call that changed nothing. The answer is not kept: a resend works it out again."""

    def __init__(self, error: Error) -> None:
        self.error = error


def refusal(code: ErrorCode, message: str) -> Refusal:
    return Refusal(Error(code, message))


class Place(Protocol):
    """Where a call waits."""

    def remove(self, call: "OpenCall") -> None: ...


@dataclass(slots=True, eq=False)
class OpenCall:
    client: "Client"
    id: int
    arrived: float
    waited: float = 0.0
    """Before it arrived here."""
    place: Place | None = None
    timer: Timer | None = None
    threaded: bool = False
    """At a barrier, and not as the client's one `wait`."""
    standing: bool = False
    ends_round: Barrier | None = None
    """Its request, if that carries the `begin_loop` to follow its release."""


@dataclass(slots=True, eq=False)
class KeptAnswer:
    record: AnswerRecord
    unacknowledged: int
    size: int


@dataclass(slots=True, eq=False)
class Client(ClientRecord):
    link: Link | None = None
    attempt: int = 0
    grace: Timer | None = None
    calls: dict[int, OpenCall] = field(default_factory=dict)
    answers: dict[int, KeptAnswer] = field(default_factory=dict)
    wait: OpenCall | None = None
    """Its call at begin_loop, or at an in-round or set-up barrier."""
    quorum_wait_began: float | None = None
    """Since its last round began: when it dropped out, or began to wait for min_tasks."""
    late_in_round: float = 0.0
    lateness: float | None = None
    reports: Reports | None = None
    last_report_call: int = 0
    joining: tuple[str, int] | None = None
    """The stage of its join in the background, and the step that it holds. Until it is admitted."""
    signed_off: bool = False
    absent_since: float = 0.0
    """When it failed, was lost or was excluded."""
    step_to_pass: int | None = None
    advanced: bool = False
    """The job passed that step while this incarnation was a member."""

    @staticmethod
    def restored(record: ClientRecord) -> "Client":
        return Client(*[getattr(record, name) for name in _STORED_FIELDS])

    def record(self) -> ClientRecord:
        return ClientRecord(*[getattr(self, name) for name in _STORED_FIELDS])

    @property
    def is_observer(self) -> bool:
        return self.id < 0

    @property
    def synced(self) -> bool:
        return self.synced_since is not None

    @property
    def absence(self) -> str | None:
        """Why the job goes on without it, unless that is by its own choice."""
        if self.presence in (Presence.FAILED, Presence.LOST):
            return self.presence.value
        # One that was excluded while it waited at begin_loop is admitted without another call.
        is_out = self.excluded and not self.synced and not self.joining
        return "excluded" if is_out and self.presence is Presence.PRESENT else None

    def mark_absent(self, now: float) -> None:
        """Comes before the change that may begin an absence, or turn it into another."""
        self.deserted &= self.absence is not None
        self.absent_since = now

    def barrier_waits(self) -> list[OpenCall]:
        """Side barriers aside."""
        threaded = [call for call in self.calls.values() if call.threaded]
        return threaded if self.wait is None else [self.wait, *threaded]

    def synced_ever_since(self, round_number: int) -> bool:
        return self.synced_since is not None and self.synced_since <= round_number

    @property
    def state(self) -> str:
        if self.presence is not Presence.PRESENT:
            return self.presence.value
        if self.is_observer:
            return "observing"
        return "synced" if self.synced else "unsynced"

    def unsynced_error(self) -> Error:
        return Error(
            ErrorCode.UNSYNCED,
            f"{self} is not in the current round, because {self.unsynced_because}; "
            "go back to begin_loop",
        )

    def __str__(self) -> str:
        return f"observer {-self.id}" if self.is_observer else f"task {self.id}"
