"""Every decision that a worker makes in its rounds. It does no I/O, and has no clock.

(catch_up.py)        under join="background", for a worker that is not in the round
begin_loop
exchange_addresses   after a change of members or a failed step
connect_ring         the same; joiners then copy the state, or replay what is left
check_links          if a call for the ring failed; those at fault then give way
step_fn              or a window of `train_diloco`
end_loop             the vote: the new state is adopted if all are there and none objects
compare_states       now and then, if that vote came in `step.commit()`, before the new state
compare_leaves       if the states differ
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import Enum, auto
from functools import partial
from typing import assert_never, cast

from coordsvc_client import Release
from coordsvc_client.jax._checkpoint.policy import Unusable
from coordsvc_client.jax._lockstep import effects as do
from coordsvc_client.jax._lockstep import events as on
from coordsvc_client.jax._lockstep import link_faults
from coordsvc_client.jax._lockstep.ballots import Ballot, Card, LinkReport, StateReport
from coordsvc_client.jax._lockstep.catch_up import CatchUp
from coordsvc_client.jax._lockstep.divergence import ShardCounts, describe_difference
from coordsvc_client.jax._lockstep.effects import Effects
from coordsvc_client.jax._lockstep.joining import Holdups, Setbacks, providers
from coordsvc_client.jax._lockstep.options import Options
from coordsvc_client.jax._lockstep.retries import why_aborted
from coordsvc_client.jax._lockstep.verification import Answer, Outcome, Verification

# After a timeout in the ring, the healthy members need this long to reach the barrier.
_TIME_TO_ARRIVE = 5.0
_PACE_INTERVAL = 2.0
# A share of the timeout, and not all of it, since members begin a round at different moments.
_LATE = 0.9
_NO_STATE = -1
_NOTHING_TO_START_FROM = (
    "the job must start over, and this worker holds only a state that has diverged, or of "
    "which its group's processes have different steps; restart it"
)
_UNCOMPARED = (
    "every member has gone, so the job goes on from the state to which task {} had caught up, "
    "at step {}; it could be compared with no other"
)


class Phase(Enum):
    CATCHING_UP = auto()
    BETWEEN_ROUNDS = auto()
    MEETING = auto()
    CONNECTING = auto()
    CHECKING_LINKS = auto()
    FETCHING_STATE = auto()
    STEPPING = auto()
    COMMITTING = auto()
    VERIFYING = auto()
    GIVING_WAY = auto()
    ENDING = auto()


class Member:
    """After `begin`, each event is the outcome of the request that it returned last."""

    def __init__(self, task_id: int, step: int, options: Options) -> None:
        self.step = step
        """Of the state that this worker holds, or is computing after `step.commit()`."""
        self.phase = Phase.BETWEEN_ROUNDS
        self._me = task_id
        self._options = options
        self._setbacks = Setbacks(options.step_timeout)
        self._verification = Verification(task_id, options)
        self._catch_up = CatchUp(task_id, options)
        self._holdups = Holdups()
        self._is_out = True
        """As far as it knows, the next round would have to admit it."""
        self._uncompared = False
        """Its state came in the background, and has not been compared with a member's."""
        self._shard_counts = ShardCounts()
        self._last_shard_warning: str | None = None
        self._stop: int | None = None
        """The step at which the job is to stop, as far as this worker knows."""
        self._request: do.Request = do.NextRound(options.steps)
        self._timeouts = 0
        """Of that request."""
        self._now = self._next_pace = 0.0
        # Since the last commit:
        self._ring_is_whole = False
        self._warming_up = False
        """A member has joined, and may have to compile."""
        self._abort_cause: str | None = None
        self._pause = 0.0
        self._strikes = 0
        # In this round:
        self._round: on.RoundBegan
        self._began = 0.0
        self._holders: list[int] = []
        """Those that hold the round's state, or can restore it."""
        self._providers: list[int] = []
        """Those that this worker has yet to ask for it."""
        self._broken: str | None = None
        """Why no step can be run."""
        self._loses_data = False
        """It has given way for a fault that pings do not show."""
        self._ready: on.StepReady
        self._voted: on.Voted
        self._pending: Callable[[], Effects] | None = None
        """What follows from the vote, once `step_fn` has ended."""

    @property
    def trusts_its_state(self) -> bool:
        """It may be saved or returned."""
        return self.step != _NO_STATE and not (self._verification.holds_back or self._uncompared)

    def is_final(self, step: int) -> bool:
        return _reaches(step, self._options.steps) or _reaches(step, self._stop)

    def disown_state(self) -> None:
        self.step = _NO_STATE

    def begin(self) -> do.Request:
        self._request = self._next_round()[-1]
        return self._request

    def handle(self, event: on.Event, now: float) -> Effects:
        self._now = now
        if not isinstance(event, on.TimedOut):
            self._timeouts = 0
        effects = self._dispatch(event)
        self._request = effects[-1]
        return effects

    def _dispatch(self, event: on.Event) -> Effects:  # noqa: C901 (It is one flat table.)
        match event:
            case on.RoundBegan():
                return self._on_round(event)
            case on.StepFinished():
                return self._on_step_finished(event)
            case on.Voted():
                return self._on_vote(event)
            case on.StepReady():
                self.phase = Phase.COMMITTING
                return (self._approve(event),)
            case on.StepFailed():
                return self._pending() if self._pending else (do.DropRing(), self._object(event))
            case on.DigestsTaken() if self.phase is Phase.STEPPING:
                return (self._approve(self._ready, self._verification.report(event)),)
            case on.DigestsTaken() | on.DigestsExchanged():
                return self._verify(event)
            case on.CardsExchanged():
                return self._on_cards(event)
            case on.LinksTried():
                return self._on_links_tried(event)
            case on.ReportsExchanged():
                return self._on_reports(event)
            case on.Restored() | on.RestoreFailed():
                return self._on_restore(event)
            case on.Copied():
                self._hold(self._round.step)
                self._setbacks.on_copy()
                return self._attempt(do.OfferState())
            case on.CopyFailed():
                return self._on_copy_failed(event)
            case _ if isinstance(event, on.CatchUpEvent):
                return self._on_catching_up(event)
            case on.Compared():
                return self._on_compared(event)
            case on.Rechecked():
                return self._on_recheck(event)
            case on.LeftOut() if self.phase is Phase.VERIFYING:
                return self._verify(event)
            case on.NothingToWaitFor():
                return self._begin_loop(*self._catch_up.unfollow())
            case on.LeftOut():
                start_over = partial(self._start_over, self._note_out())
                return self._after_step_fn("this task is out of the round", start_over)
            case on.TimedOut():
                return self._on_timeout(event)
            case on.LoopEnded():
                # The loop ends at once for a source that has claimed a checkpoint of the last step.
                self.phase = Phase.ENDING
                self._hold(self.step)
                return (do.Finish() if self.is_final(self.step) else do.Restore(event.claimed),)
        assert_never(event)

    # Forming a round

    def _on_round(self, rnd: on.RoundBegan) -> Effects:
        self._round, self._began, self._is_out = rnd, self._now, False
        self._broken, self._loses_data, self._pending = None, False, None
        self._note_stop(rnd.stop)
        if rnd.joined:
            self._warming_up = True
            self._shard_counts.forget()
        if self._ring_is_whole and not rnd.joined and not rnd.departed:
            return self._attempt()
        return self._on_admission() if self._me in rnd.joined else self._meet()

    def _on_admission(self) -> Effects:
        rnd, catch_up = self._round, self._catch_up
        self._verification.synced_since = rnd.number
        self._verification.holds_back &= self._me not in rnd.sources
        if self.is_final(rnd.step) and self._me not in rnd.sources:
            return self._leave_round()
        if catch_up.is_near(rnd):
            return self._meet()
        if self._options.join == "background" and catch_up.could_do_without_it(rnd):
            # It was lost while it waited here, say. A retry costs the others less than a copy.
            return self._leave_round(*catch_up.on_setback(None))
        return self._before([do.CloseFeed(), *catch_up.unfollow()], self._meet())

    def _meet(self) -> Effects:
        rnd, self.phase = self._round, Phase.MEETING
        # A link can stay if both its ends have been through the last commit.
        stayed = self._ring_is_whole and self._me not in rnd.joined
        kept = tuple(x for x in (rnd.successor, rnd.predecessor) if stayed and x not in rnd.joined)
        opening = do.OpenRound(kept, self._timeout)
        if not (rnd.cold and self._me in rnd.sources):
            return opening, self._introduce()
        if self.step == rnd.step:
            return opening, do.ImposeOptions(), self._introduce()
        if not rnd.step:
            return (do.GiveUp(_NOTHING_TO_START_FROM),)
        return opening, do.ImposeOptions(), do.Restore(rnd.step)

    def _introduce(self, unusable: Unusable | None = None) -> do.ExchangeCards:
        step = max(self.step, self._round.claimed or _NO_STATE)
        stop = self._stop if self.is_final(self._round.step) else None
        card = Card(step=step, unusable=unusable, stop=stop)
        has_news = self._me in self._round.joined or stop
        return do.ExchangeCards(card if has_news else None, self._with_slack(self._timeout))

    def _on_cards(self, event: on.CardsExchanged) -> Effects:
        rnd, present = self._round, set(event.release.members)
        self._holders = [each for each in rnd.sources if each in present]
        if not self._holders:
            return self._leave_round()
        first = self._holders[0]
        orders: list[do.Order] = [] if self._me in rnd.sources else [do.CheckOptions()]
        word = event.cards.get(first, Card())
        if word.unusable:
            return self._leave_round(*orders, do.PassOver(rnd.step, word.unusable))
        if word.stop:
            self._note_stop(word.stop)
            return self._start_over() if self._me in rnd.sources else self._leave_round()
        cause = "every worker dropped out" if rnd.cold and rnd.number > 1 else self._abort_cause
        if first == self._me and cause and not rnd.preempted:
            orders.append(do.CountRetry(cause))
        if rnd.cold:
            peers = (each for each, card in event.cards.items() if card.step == rnd.step)
            self._holders += [each for each in peers if each != first]
        if self._note_departures(event.release):
            return self._fetch_state(present, *orders)
        self.phase = Phase.CONNECTING
        return *orders, do.Dial(self._timeout)

    def _on_links_tried(self, event: on.LinksTried) -> Effects:
        problem = next(iter(event.problems.values()), "")
        # Without connect_ring, a member whose predecessor could not call would wait in vain.
        barrier = "connect_ring" if self.phase is Phase.CONNECTING else "check_links"
        report = LinkReport(tuple(event.problems), problem[:1000])
        return (do.ExchangeReports(barrier, report, self._with_slack(self._timeout)),)

    def _on_reports(self, event: on.ReportsExchanged) -> Effects:
        rnd, present = self._round, set(event.release.members)
        if self._note_departures(event.release) or not event.reports:
            return self._fetch_state(present)
        if self.phase is Phase.CONNECTING:
            caller, report = min(event.reports.items())
            self._broken = f"task {caller} could not call the next: {report.problem}"
            self.phase = Phase.CHECKING_LINKS
            return (do.Ping(link_faults.peers_to_ping(rnd.members, rnd.rank), self._timeout),)
        unreachable = {each: report.unreachable for each, report in event.reports.items()}
        leaving = link_faults.who_gives_way(rnd.members, unreachable, self._holders)
        if (peers := leaving.get(self._me)) is None:
            return self._fetch_state(present - leaving.keys())
        caller = next(
            each
            for each in (self._me, *peers)
            if each in unreachable and self._me in (each, *unreachable[each])
        )
        return self._give_way(peers, f"task {caller} says: {event.reports[caller].problem}")

    def _note_departures(self, release: Release) -> bool:
        if release.departed:
            self._broken = f"task {release.departed[0]} has dropped out"
        return bool(release.departed)

    # Getting the state. A joiner does so even if the step is lost, since from the next round on
    # it counts as a source.

    def _fetch_state(self, present: set[int], *orders: do.Order) -> Effects:
        rnd = self._round
        self.phase = Phase.FETCHING_STATE
        sources = [each for each in rnd.sources if each in present]
        # If a cold job's source has gone, one that claimed the same step stands in.
        sources = sources or [each for each in self._holders if each in present][:1]
        if not sources:
            return self._leave_round(*orders)
        if self._me not in sources:
            joiners = [each for each in rnd.joined if each in present and each not in sources]
            self._providers = providers(self._me, sources, joiners)
            if (followed := self._catch_up.source) is None:
                return *orders, do.Copy(self._providers.pop(0), self._timeout)
            self._providers = sorted(sources, key=lambda each: each != followed)
            return self._before(orders, self._replay_the_rest())
        if self.step != rnd.step:
            return *orders, do.Restore(rnd.step)
        return self._attempt(*orders, do.OfferState())

    def _on_copy_failed(self, event: on.CopyFailed) -> Effects:
        failed = self._request
        assert isinstance(failed, do.Copy | do.Compare)
        what = "copy step {} from" if isinstance(failed, do.Copy) else "compare step {} with"
        note = do.Log(
            f"could not {what.format(self._round.step)} task {failed.provider}: {event.reason}"
        )
        if self._providers:
            return note, replace(failed, provider=self._providers.pop(0))
        if last_word := self._setbacks.on_failed_copy(event.reason):
            return note, do.GiveUp(last_word)
        return self._leave_round(note)

    def _on_restore(self, event: on.Restored | on.RestoreFailed) -> Effects:
        if isinstance(event, on.Restored):
            self._hold(event.step)
        if self.phase is Phase.MEETING:
            return (self._introduce(None if isinstance(event, on.Restored) else event.verdict),)
        if isinstance(event, on.RestoreFailed):
            return self._leave_round()
        return (do.Finish(),) if self.phase is Phase.ENDING else self._attempt(do.OfferState())

    def _hold(self, step: int) -> None:
        self.step, self._verification.holds_back, self._uncompared = step, False, False

    # Joining in the background

    def _on_catching_up(self, event: on.CatchUpEvent) -> Effects:
        if isinstance(event, on.FeedCopied):
            self._hold(event.step)
            self._uncompared = True
        elif isinstance(event, on.Replayed):
            self.step = self._next_step
        if self.phase is Phase.CATCHING_UP:
            answer = self._catch_up.handle(event, self._now)
            if answer and isinstance(answer[-1], do.Request):
                return cast(Effects, answer)
            return self._begin_loop(*cast(tuple[do.Order, ...], answer))
        if isinstance(event, on.ReplayFailed):
            orders = self._catch_up.on_failed_replay(event)
            return *orders, do.Copy(self._providers.pop(0), self._timeout)
        assert isinstance(event, on.Replayed | on.FeedIdle | on.FeedLost)
        if problem := self._catch_up.problem_in_round(event, self._now):
            return self._leave_round(*self._catch_up.on_setback(problem))
        return self._replay_the_rest()

    def _replay_the_rest(self) -> Effects:
        if self.step < self._round.step:
            return (self._catch_up.advance(),)
        return *self._catch_up.unfollow(), do.Compare(self._providers.pop(0), self._timeout)

    def _on_compared(self, event: on.Compared) -> Effects:
        if not event.differing:
            return self._dispatch(on.Copied())
        assert isinstance(self._request, do.Compare)
        provider, self.step = self._request.provider, _NO_STATE
        text = describe_difference(self._round.step - 1, [self._me], [provider], event.differing)
        return *self._catch_up.on_difference(text), do.Copy(provider, self._timeout)

    # The step and its vote

    def _attempt(self, *orders: do.Order) -> Effects:
        self.phase = Phase.STEPPING
        if self._uncompared:
            self._uncompared = False
            orders += (do.Log(_UNCOMPARED.format(self._me, self.step)),)
        if self._round.preempted:
            # The preempted save and leave now, since a whole step might outlast their notice.
            return *orders, self._vote(Ballot(), self.step, self._timeout)
        if self._broken is not None:
            return *orders, self._object(on.StepFailed(self._broken))
        if self._options.stride > 1 and len(self._round.members) > 1:
            self._setbacks.on_inner_steps()
        return *orders, do.RunStep(self._timeout)

    def _on_step_finished(self, event: on.StepFinished) -> Effects:
        orders: list[do.Order] = []
        if not self._warming_up and self._now >= self._next_pace:
            # The coordinator cannot see who is slow, as all wait for that one in the ring.
            self._next_pace = self._now + _PACE_INTERVAL
            orders.append(do.ReportPace(event.compute_seconds))
        if self._pending:
            return self._before(orders, self._pending())
        if self._checks_at(self._next_step) and self._verification.has_work(self._round.members):
            self._ready = event.ready
            return *orders, do.TakeDigests()
        return *orders, self._approve(event.ready)

    def _approve(self, ready: on.StepReady, report: StateReport | None = None) -> do.Vote:
        ballot = Ballot(
            stop=ready.stop or _reaches(self._next_step, self._stop),
            shards=self._shard_counts.news(ready.shards),
            may_compile=self._warming_up and self.phase is Phase.COMMITTING,
            **(vars(report) if report else {}),
        )
        return self._vote(ballot, self._next_step, self._timeout)

    def _object(self, failure: on.StepFailed) -> do.Vote:
        ballot = Ballot(
            objection=failure.reason[:1000],
            sent=failure.sent,
            starved_at=failure.starved_at,
            late=self._now - self._began - failure.seconds_in_sums > _LATE * self._timeout,
        )
        return self._vote(ballot, self.step, max(0.0, self._timeout - failure.waited))

    def _vote(self, ballot: Ballot, step: int, timeout: float) -> do.Vote:
        # In the other cases there is work to do between the vote and the next round, or, under a
        # strict on_divergence, the ballots may undo a vote that nobody objected to.
        and_begin = (
            self.step < step
            and self.phase is not Phase.COMMITTING
            and not (self._strikes or ballot.stop or self._checks_at(step))
            and self._options.on_divergence == "warn"
        )
        ballot = replace(ballot, strikes=self._strikes) if self._strikes else ballot
        return do.Vote(ballot, step, and_begin, self._with_slack(timeout))

    def _on_vote(self, event: on.Voted) -> Effects:
        rnd, release, self._voted = self._round, event.release, event
        if rnd.preempted:
            orders: list[do.Order] = [self._drop_ring(), do.RepeatStep()]
            if release.leader == self._me:
                orders.append(do.ExemptNextRound())
            return self._next_round(
                *orders, do.ConsiderSaving(release.members, event.ballots, False)
            )
        if not release.ok:
            overdue = self._now - self._began > self._options.step_timeout
            return self._abort(why_aborted(release, event.ballots, overdue=overdue))
        miscount = self._shard_counts.compare(release.members, event.ballots)
        if miscount and self._options.on_divergence != "warn":
            return self._abort(miscount)
        orders = []
        if miscount and miscount != self._last_shard_warning:
            orders.append(do.Log(f"in step {rnd.step}, {miscount}"))
        self._last_shard_warning = miscount
        if any(each.stop for each in event.ballots.values()):
            self._stop = self._next_step
            orders.append(do.RecordStop(self._stop))
        self.step = self._next_step
        self._ring_is_whole, self._abort_cause, self._pause, self._strikes = True, None, 0.0, 0
        self._setbacks.on_commit()
        self._catch_up.on_commit()
        # Nobody replays the last step. With that state, and no word of a stop, it could train on.
        orders.insert(0, do.CloseFeed() if self.is_final(self.step) else do.PassOn())
        return self._before(orders, self._after_step_fn(None, self._adopt))

    def _after_step_fn(self, abort_cause: str | None, then: Callable[[], Effects]) -> Effects:
        if self.phase is not Phase.COMMITTING:
            return then()
        self._pending = then
        return (do.ResumeStep(abort_cause),)

    def _abort(self, cause: str) -> Effects:
        assert isinstance(self._request, do.Vote)
        self._abort_cause = cause
        retry = partial(self._retry, reported=self._request.and_begin)
        return self._before([self._drop_ring()], self._after_step_fn(cause, retry))

    def _retry(self, *, reported: bool) -> Effects:
        rnd, event, step_timeout = self._round, self._voted, self._options.step_timeout
        text = f"{self._options.wording.retry.format(rnd.step)}, as {self._abort_cause}"
        orders: list[do.Order] = [] if reported else [do.RepeatStep()]
        orders.append(do.Log(text, warning=event.release.leader == self._me))
        if event.release.departed:
            return self._next_round(*orders)
        lossy = link_faults.lossy_links(rnd.members, event.ballots)
        self._strikes += any(self._me in link for link in lossy)
        if peers := link_faults.repeat_offenders(lossy, event.ballots).get(self._me):
            self._loses_data = True
            return self._give_way(peers, f"its link with task {peers[0]} loses data", *orders)
        # A brief fault in the network must not use up all the retries in a moment.
        pause, self._pause = self._pause, min(self._pause * 2 or 0.05, 2.0, step_timeout / 2)
        return self._next_round(*orders, do.Pause(pause))

    # After a commit

    def _checks_at(self, step: int) -> bool:
        """Are the states of this step compared? All members answer alike, even before the vote."""
        every, last = self._options.verify_every, _reaches(step, self._options.steps)
        return self._warming_up or last or bool(every and step % every == 0)

    def _adopt(self) -> Effects:
        planned = self._checks_at(self.step)
        if not planned and not self.is_final(self.step):
            return self._before([do.Adopt()], self._go_on(self._voted.release.members))
        self.phase = Phase.VERIFYING
        aside = not planned and self._options.on_divergence == "warn"
        timeout = self._with_slack(self._timeout)
        answer = self._verification.begin(self.step - 1, self._voted, timeout, aside=aside)
        return self._before([do.Adopt()], self._follow(answer))

    def _verify(self, event: on.DigestsTaken | on.DigestsExchanged | on.LeftOut) -> Effects:
        return self._follow(self._verification.handle(event))

    def _follow(self, answer: Answer) -> Effects:
        if self._verification.is_outvoted:
            self.step = _NO_STATE
        if not isinstance(answer, Outcome):
            return (answer,)
        orders = [do.Log(answer.warning)] if answer.warning else []
        if self._me in answer.trusted:
            return self._before(orders, self._go_on(answer.trusted))
        return self._leave_round(*orders)

    def _go_on(self, members: tuple[int, ...]) -> Effects:
        self._warming_up = False
        orders: list[do.Order] = []
        if self._options.join == "blocking" and self._me == self._round.sources[0]:
            orders += map(do.Log, self._holdups.after(self._round, self._now - self._began))
        last = self.is_final(self.step)
        return self._next_round(*orders, do.ConsiderSaving(members, self._voted.ballots, last))

    def _note_stop(self, stop: int | None) -> None:
        self._stop = min(filter(None, (self._stop, stop)), default=None)

    @staticmethod
    def _before(orders: Sequence[do.Order], effects: Effects) -> Effects:
        earlier: tuple[do.Order, ...] = (*orders, *effects[:-1])
        return *earlier, effects[-1]

    # Leaving a round

    def _start_over(self, *orders: do.Order) -> Effects:
        return self._next_round(*orders, self._drop_ring())

    def _note_out(self) -> do.CloseFeed:
        self._is_out = True
        return do.CloseFeed()

    def _give_way(self, peers: list[int], problem: str, *orders: do.Order) -> Effects:
        """It stays out until its links work, so that the others lose no more steps to them."""
        if last_word := self._setbacks.on_giving_way(problem, self._now):
            return *orders, do.GiveUp(last_word)
        self.phase = Phase.GIVING_WAY
        text = f"task {self._me} gives way until it and the others can reach each other ({problem})"
        orders += (do.Log(text), self._drop_ring(), self._note_out(), do.DropOut())
        orders += (*self._catch_up.unfollow(), do.Pause(self._setbacks.pause))
        # The peer may need a whole timeout to find that it cannot call back.
        return *orders, do.Recheck(tuple(peers), 2 * self._options.step_timeout)

    def _on_recheck(self, event: on.Rechecked) -> Effects:
        if event.problem is None:
            # Or it could come back again and again, and use up the step's retries.
            others_first = self._loses_data and event.others_at == self._round.step
            if self._now >= self._setbacks.back_at and not others_first:
                return self._next_round()
        elif last_word := self._setbacks.on_failed_recheck(event.problem, self._now):
            return (do.GiveUp(last_word),)
        assert isinstance(self._request, do.Recheck)
        return do.Pause(self._setbacks.pause), self._request

    def _leave_round(self, *orders: do.Order) -> Effects:
        """Without the round's state it must not stay, or it would be a source in the next."""
        return self._next_round(*orders, self._drop_ring(), self._note_out(), do.DropOut())

    def _next_round(self, *orders: do.Order) -> Effects:
        catch_up, orders = self._catch_up, (*orders, *self._catch_up.unfollow())
        may_catch_up = self._options.join == "background" and not catch_up.has_given_up
        if not (self._is_out and may_catch_up) or self.is_final(self.step):
            return self._begin_loop(*orders)
        self.phase = Phase.CATCHING_UP
        return *orders, do.Survey(brief=False)

    def _begin_loop(self, *orders: do.Order) -> Effects:
        self.phase = Phase.BETWEEN_ROUNDS
        steps = self._stop if self._stop and not _reaches(self._stop, self._options.steps) else None
        return *orders, do.NextRound(steps or self._options.steps)

    def _drop_ring(self) -> do.DropRing:
        self._ring_is_whole = False
        return do.DropRing()

    # Timeouts

    def _on_timeout(self, event: on.TimedOut) -> Effects:
        """A minority may not exclude the rest, so it can only wait again."""
        again = self._request
        if isinstance(again, do.Barrier):
            again = replace(again, timeout=self._options.step_timeout)
        if self._me in event.missing:
            return (again,)  # News of a timeout that this worker caused.
        self._timeouts += 1
        note = do.Log(f"most of the workers are late: {event.message}")
        if self._timeouts <= self._options.max_retries:
            return note, again
        what = "a step has timed out again and again"
        return note, do.GiveUpRetrying(what, "most of the workers are stuck")

    @property
    def _next_step(self) -> int:
        return self._options.after(self.step)

    @property
    def _timeout(self) -> float:
        options = self._options
        return options.first_step_timeout if self._warming_up else options.step_timeout

    def _with_slack(self, timeout: float) -> float:
        return timeout + min(_TIME_TO_ARRIVE, self._options.step_timeout)


def _reaches(step: int, end: int | None) -> bool:
    return end is not None and step >= end
