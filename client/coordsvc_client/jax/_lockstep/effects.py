"""What the machine asks of the driver.

Each answer of the machine is some orders, to be done in turn, and one request, whose outcome is the
next event.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from coordsvc_client.jax._checkpoint.policy import Unusable
from coordsvc_client.jax._lockstep.ballots import Ballot, Card, LinkReport, StateReport


@dataclass(frozen=True)
class NextRound:
    """Outcome: `RoundBegan`, `LoopEnded` or `TimedOut`."""

    steps: int | None
    """Where the loop ends."""


@dataclass(frozen=True)
class ExchangeCards:
    """Outcome: `CardsExchanged`. This and the next three may also give `LeftOut` or `TimedOut`."""

    card: Card | None
    timeout: float


@dataclass(frozen=True)
class ExchangeReports:
    """Outcome: `ReportsExchanged`."""

    barrier: str
    report: LinkReport
    timeout: float


@dataclass(frozen=True)
class ExchangeDigests:
    """Outcome: `DigestsExchanged`."""

    barrier: str
    report: StateReport
    timeout: float
    aside: bool
    """It is a side barrier, since members may be waiting at the next begin_loop."""


@dataclass(frozen=True)
class Vote:
    """Outcome: `Voted`. The driver adds to the ballot how this worker's saving stands."""

    ballot: Ballot
    step: int
    """Where the members will be if the vote succeeds."""
    and_begin: bool
    """It also waits at the next begin_loop, with the next step, or this one if the vote fails."""
    timeout: float


@dataclass(frozen=True)
class Restore:
    """Outcome: `Restored` or `RestoreFailed`."""

    step: int


@dataclass(frozen=True)
class Dial:
    """Makes the ring's link to the successor, if it is not there. Outcome: `LinksTried`."""

    timeout: float


@dataclass(frozen=True)
class Ping:
    """Outcome: `LinksTried`."""

    peers: tuple[int, ...]
    timeout: float


@dataclass(frozen=True)
class Recheck:
    """From outside the round, tries both ways those peers that are still in it.

    Outcome: `Rechecked`, or `NothingToWaitFor`.
    """

    peers: tuple[int, ...]
    timeout: float


@dataclass(frozen=True)
class Copy:
    """Outcome: `Copied` or `CopyFailed`."""

    provider: int
    timeout: float


@dataclass(frozen=True)
class Compare:
    """This worker's state with the provider's. Outcome: `Compared` or `CopyFailed`."""

    provider: int
    timeout: float


@dataclass(frozen=True)
class Survey:
    """Of the job. Outcome: `Surveyed`. This and the next may also give `NothingToWaitFor`."""

    brief: bool


@dataclass(frozen=True)
class Advance:
    """Takes what the followed member has sent next: its state, or a step, which it replays.

    Outcome: `FeedCopied`, `Replayed`, `ReplayFailed`, `FeedIdle` or `FeedLost`.
    """

    stage: str
    behind: int
    """These two are for the timeline."""
    compiles: bool
    """The replay gets a shard."""


@dataclass(frozen=True)
class Rehearse:
    """Calls `step_fn` up to its first sum, to compile it. Outcome: `Rehearsed`."""


@dataclass(frozen=True)
class RunStep:
    """Outcome: `StepFinished`, `StepFailed` or `StepReady`."""

    timeout: float


@dataclass(frozen=True)
class ResumeStep:
    """Ends the wait in `step.commit()`. Outcome: `StepFinished`, or `StepFailed` if it aborts."""

    abort_cause: str | None


@dataclass(frozen=True)
class TakeDigests:
    """Of the latest state, even one that is yet to be voted on. Outcome: `DigestsTaken`."""


@dataclass(frozen=True)
class Finish:
    """Training is over, and this worker holds the final state."""


@dataclass(frozen=True)
class GiveUp:
    """This worker leaves with an error. The job goes on."""

    reason: str


@dataclass(frozen=True)
class GiveUpRetrying:
    """Fails the job."""

    what: str
    cause: str


@dataclass(frozen=True)
class FailJob:
    reason: str


Barrier = ExchangeCards | ExchangeReports | ExchangeDigests | Vote
Request = (
    NextRound
    | Barrier
    | Restore
    | Dial
    | Ping
    | Recheck
    | Copy
    | Compare
    | Survey
    | Advance
    | Rehearse
    | RunStep
    | ResumeStep
    | TakeDigests
    | Finish
    | GiveUp
    | GiveUpRetrying
    | FailJob
)


@dataclass(frozen=True)
class OpenRound:
    """Drops the ring's links but for those with these tasks, and lets this round's callers in."""

    kept: tuple[int, ...]
    timeout: float


@dataclass(frozen=True)
class DropRing:
    """Closes its links, which ends the neighbours' waits, and theirs in turn."""


@dataclass(frozen=True)
class OfferState:
    """Lets this round's joiners copy it."""


@dataclass(frozen=True)
class Adopt:
    """The state that the step has computed becomes this worker's, and `after_commit` gets it."""


@dataclass(frozen=True)
class PassOn:
    """Gives the totals of the step that has just committed to those who follow this member."""


@dataclass(frozen=True)
class CloseFeed:
    """Hangs up on them, and takes no more until it runs a step again."""


@dataclass(frozen=True)
class Follow:
    """Asks that member for its state and for the totals of its later steps."""

    source: int


@dataclass(frozen=True)
class Unfollow:
    pass


@dataclass(frozen=True)
class ReportJoining:
    stage: str
    step: int


@dataclass(frozen=True)
class RecordStop:
    step: int


@dataclass(frozen=True)
class RepeatStep:
    """The next begin_loop reports this step again."""


@dataclass(frozen=True)
class DropOut:
    pass


@dataclass(frozen=True)
class ImposeOptions:
    pass


@dataclass(frozen=True)
class CheckOptions:
    """Raises if they are not the job's."""


@dataclass(frozen=True)
class PassOver:
    """This checkpoint is not to be claimed again."""

    step: int
    verdict: Unusable


@dataclass(frozen=True)
class CountRetry:
    """Fails the job if this is one too many."""

    cause: str


@dataclass(frozen=True)
class ExemptNextRound:
    """This round ran no step, so the next is no retry, even if every worker leaves."""


@dataclass(frozen=True)
class ConsiderSaving:
    members: tuple[int, ...]
    ballots: Mapping[int, Ballot]
    last: bool


@dataclass(frozen=True)
class Pause:
    seconds: float


@dataclass(frozen=True)
class ReportPace:
    compute_seconds: float


@dataclass(frozen=True)
class Log:
    text: str
    warning: bool = True


Order = (
    OpenRound
    | DropRing
    | OfferState
    | Adopt
    | PassOn
    | CloseFeed
    | Follow
    | Unfollow
    | ReportJoining
    | RecordStop
    | RepeatStep
    | DropOut
    | ImposeOptions
    | CheckOptions
    | PassOver
    | CountRetry
    | ExemptNextRound
    | ConsiderSaving
    | Pause
    | ReportPace
    | Log
)
Effects = tuple[*tuple[Order, ...], Request]
