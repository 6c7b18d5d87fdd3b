"""One member's part in comparing the members' states, and what `on_divergence` makes of it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from coordsvc_client.jax._lockstep import effects as do
from coordsvc_client.jax._lockstep import events as on
from coordsvc_client.jax._lockstep.ballots import StateReport
from coordsvc_client.jax._lockstep.divergence import Verdict, whole_digest
from coordsvc_client.jax._lockstep.options import Options

_MOST_HEALINGS = 3


@dataclass(frozen=True)
class Outcome:
    trusted: tuple[int, ...]
    """Those that stay in the round, and may save."""
    warning: str | None = None


Answer = do.Request | Outcome


class Verification:
    def __init__(self, task_id: int, options: Options) -> None:
        self.synced_since = 0
        self.holds_back = False
        """A check of this worker's state is due, and has had no verdict that could matter."""
        self._me = task_id
        self._is_on = options.verify_every is not None
        self._policy = options.on_divergence
        self._advice = options.wording.divergence
        self._times_outvoted = 0
        """In a row."""
        # In this check:
        self._own: on.DigestsTaken
        self._step = 0
        self._barrier: do.ExchangeDigests
        self._verdict: Verdict | None = None

    @property
    def is_outvoted(self) -> bool:
        """Its state must be replaced."""
        verdict = self._verdict
        return self._policy == "heal" and verdict is not None and self._me in verdict.outliers

    def has_work(self, members: tuple[int, ...]) -> bool:
        return self._is_on and len(members) > 1

    def report(self, own: on.DigestsTaken) -> StateReport:
        self._own = own
        return StateReport(whole_digest(own.digests), self.synced_since)

    def begin(self, step: int, vote: on.Voted, timeout: float, *, aside: bool) -> Answer:
        """After a commit. The ballots have the digests, unless the vote came before the state."""
        members, ballots = vote.release.members, vote.ballots
        self._step, self._verdict = step, None
        self._barrier = do.ExchangeDigests("compare_states", StateReport(), timeout, aside)
        self.holds_back = self.has_work(members) and self._policy != "warn"
        if all(each in ballots and ballots[each].digest for each in members):
            return self._judge(members, ballots)
        if self.has_work(members):
            return do.TakeDigests()
        # With no digests they meet all the same, as begin_loop would give a joiner too little time.
        return self._barrier if any(x.may_compile for x in ballots.values()) else Outcome(members)

    def handle(self, event: on.DigestsTaken | on.DigestsExchanged | on.LeftOut) -> Answer:
        if isinstance(event, on.DigestsTaken):
            return replace(self._barrier, report=self.report(event))
        if isinstance(event, on.LeftOut):
            return self._conclude(self._verdict, (), {}) if self._verdict else Outcome(())
        if self._verdict:
            return self._conclude(self._verdict, event.release.members, event.reports)
        return self._judge(event.release.members, event.reports)

    def _judge(self, members: tuple[int, ...], reports: Mapping[int, StateReport]) -> Answer:
        if not (verdict := Verdict.of(reports)).outliers:
            self.holds_back, self._times_outvoted = False, 0
            return Outcome(members)
        self._verdict = verdict
        leaves = self._own.digests if self._me in verdict.witnesses else ()
        return replace(self._barrier, barrier="compare_leaves", report=StateReport(leaves=leaves))

    def _conclude(
        self, verdict: Verdict, present: tuple[int, ...], shown: Mapping[int, StateReport]
    ) -> Answer:
        difference = verdict.describe(self._step, shown, self._own.names)
        if self._policy == "fail":
            return do.FailJob(self._with_advice(difference, ""))
        self.holds_back = False
        if self._policy == "warn":
            return Outcome(present, self._with_advice(difference, ", and training goes on so"))
        self._times_outvoted = self._times_outvoted + 1 if self.is_outvoted else 0
        if self._times_outvoted >= _MOST_HEALINGS:
            again = f", as this worker's has {_MOST_HEALINGS} times running"
            return do.GiveUp(self._with_advice(difference, again))
        outliers = verdict.outliers
        trusted = tuple(each for each in present if each not in outliers)
        return Outcome(trusted, self._with_advice(difference, ", and will be copied afresh"))

    def _with_advice(self, difference: str, consequence: str) -> str:
        return f"{difference}{consequence}. {self._advice}"
