"""What the driver tells the machine. Each is the outcome of an effect."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from coordsvc_client import Release
from coordsvc_client.jax._checkpoint.policy import Unusable
from coordsvc_client.jax._lockstep.ballots import Ballot, Card, LinkReport, StateReport


@dataclass(frozen=True)
class RoundBegan:
    """The fields of a `Round`, and two more."""

    number: int
    step: int
    members: tuple[int, ...]
    rank: int
    joined: tuple[int, ...]
    departed: tuple[int, ...]
    sources: tuple[int, ...]
    preempted: tuple[int, ...]
    claimed: int
    """The latest checkpoint that this worker has offered to restore, or 0."""
    stop: int | None = None
    """The step at which the job was stopped. Only joiners and the first source are told."""

    @property
    def cold(self) -> bool:
        return len(self.joined) == len(self.members)

    @property
    def successor(self) -> int:
        """The member that this one sends to in the ring."""
        return self.members[(self.rank + 1) % len(self.members)]

    @property
    def predecessor(self) -> int:
        return self.members[self.rank - 1]


@dataclass(frozen=True)
class LoopEnded:
    """The job has reached its last step, and this worker is a source."""

    claimed: int


@dataclass(frozen=True)
class LeftOut:
    """A barrier says that this task is no longer in the round."""


@dataclass(frozen=True)
class TimedOut:
    """At a barrier, with too few there to exclude the others."""

    missing: tuple[int, ...]
    message: str


@dataclass(frozen=True)
class Restored:
    step: int


@dataclass(frozen=True)
class RestoreFailed:
    verdict: Unusable


@dataclass(frozen=True)
class CardsExchanged:
    release: Release
    cards: Mapping[int, Card]


@dataclass(frozen=True)
class LinksTried:
    problems: Mapping[int, str]
    """By the peer that could not be reached."""


@dataclass(frozen=True)
class Rechecked:
    problem: str | None
    others_at: int | None
    """The step that the others are trying, unless they are too few to run any."""


@dataclass(frozen=True)
class NothingToWaitFor:
    """The job has finished, or this worker has a preemption notice."""


@dataclass(frozen=True)
class ReportsExchanged:
    release: Release
    reports: Mapping[int, LinkReport]


@dataclass(frozen=True)
class Copied:
    pass


@dataclass(frozen=True)
class CopyFailed:
    reason: str


@dataclass(frozen=True)
class StepReady:
    """What `step_fn` has to say at the vote. As an event, it is waiting in `step.commit()`."""

    stop: bool
    shards: tuple[int, ...]


@dataclass(frozen=True)
class StepFinished:
    """The next state has been computed."""

    ready: StepReady
    compute_seconds: float


@dataclass(frozen=True)
class StepFailed:
    reason: str
    waited: float = 0.0
    """In the ring, just before it gave up."""
    sent: int | None = None
    starved_at: int | None = None
    """These two are as in a `Ballot`."""
    seconds_in_sums: float = 0.0


@dataclass(frozen=True)
class Voted:
    release: Release
    ballots: Mapping[int, Ballot]


@dataclass(frozen=True)
class DigestsTaken:
    digests: tuple[int, ...]
    names: Sequence[str]
    """Of the leaves."""


@dataclass(frozen=True)
class DigestsExchanged:
    release: Release
    reports: Mapping[int, StateReport]


@dataclass(frozen=True)
class Surveyed:
    is_training: bool
    """Enough members will stay for the job to go on without this worker."""
    step: int
    min_tasks: int
    sources: tuple[int, ...]
    """The members that may be followed. A brief survey lists none."""


@dataclass(frozen=True)
class FeedCopied:
    """The followed member's snapshot is now this worker's state."""

    step: int


@dataclass(frozen=True)
class Replayed:
    behind: int | None
    """Steps that the member is known to have committed since. None if it will send no more."""
    seconds: float


@dataclass(frozen=True)
class ReplayFailed:
    """The state is as it was."""

    step: int
    reason: str


@dataclass(frozen=True)
class FeedIdle:
    """Nothing whole has come for a moment."""

    received: int
    """Bytes so far."""


@dataclass(frozen=True)
class FeedLost:
    reason: str
    busy: bool = False
    """The member runs no step just now, or is sending another joiner a snapshot."""
    overflow: bool = False
    """This worker had no room for more totals."""


@dataclass(frozen=True)
class Rehearsed:
    pass


@dataclass(frozen=True)
class Compared:
    differing: tuple[str, ...]
    """The names of the leaves."""


CatchUpEvent = Surveyed | FeedCopied | Replayed | ReplayFailed | FeedIdle | FeedLost | Rehearsed
Event = (
    CatchUpEvent
    | Compared
    | RoundBegan
    | LoopEnded
    | LeftOut
    | TimedOut
    | Restored
    | RestoreFailed
    | CardsExchanged
    | LinksTried
    | Rechecked
    | NothingToWaitFor
    | ReportsExchanged
    | Copied
    | CopyFailed
    | StepReady
    | StepFinished
    | StepFailed
    | Voted
    | DigestsTaken
    | DigestsExchanged
)
