"""The part of the machine that joins in the background: whom to follow, and when to stop.

It follows a member, replays until it has nearly caught up, and only then asks to be admitted. Each
answer is effects, or orders alone when it is time for begin_loop.
"""

from dataclasses import dataclass

from coordsvc_client.jax._lockstep import effects as do
from coordsvc_client.jax._lockstep import events as on
from coordsvc_client.jax._lockstep.options import Options

COPYING, CATCHING_UP, COMPILING = "copying", "catching up", "compiling"

_TRIES = 4
_PAUSE = 0.25
_SILENCE = 5.0
_REPORT_INTERVAL = 0.25
# The second compiles what a step without a shard needs, or all again if the first moved the state.
_REPLAYS_TO_WARM_UP = 2
# It cannot gain if it is no nearer after each of so many stretches in a row.
_STRETCHES, _STRETCH_REPLAYS, _STRETCH_SECONDS = 3, 4, 1.0
# What it may have left to replay once admitted, while the members wait: either is enough.
_ROUNDS_LEFT, _SECONDS_LEFT = 3, 0.2

Answer = tuple[do.Order | do.Request, ...]


@dataclass
class _Pass:
    """One member, followed from one snapshot."""

    source: int
    step: int
    """That this worker holds, or before the copy, that the job was at."""
    compiles: bool
    copied: bool = False
    received: int = 0
    overdue_since: float | None = None
    """The job has moved on, and nothing has come."""
    stretch: tuple[int, float, int] | None = None
    """The replays, the time and the lag at its start."""
    stretches_lost: int = 0


class CatchUp:
    def __init__(self, task_id: int, options: Options) -> None:
        self.has_given_up = False
        """It takes the blocking copy, until it has been a member again."""
        self._me = task_id
        self._options = options
        self._only_compiles = options.layouts is not None
        """A group does, and then takes the blocking copy."""
        self._silence = min(_SILENCE, options.step_timeout)
        self._pass: _Pass | None = None
        self._failures = self._turn = self._replays = 0
        self._has_rehearsed = False
        self._min_tasks, self._job_step = 1, 0
        self._behind = 0
        self._replay_seconds = self._next_report = 0.0

    @property
    def source(self) -> int | None:
        """The member whose steps lead on from this worker's state."""
        return self._pass.source if self._pass and self._pass.copied else None

    @property
    def _is_compiled(self) -> bool:
        return self._has_rehearsed or self._replays >= _REPLAYS_TO_WARM_UP

    def on_commit(self) -> None:
        self.has_given_up, self._failures = False, 0

    def unfollow(self) -> tuple[do.Order, ...]:
        followed, self._pass = self._pass, None
        return (do.Unfollow(),) if followed else ()

    # Before begin_loop

    def handle(self, event: on.CatchUpEvent, now: float) -> Answer:
        if isinstance(event, on.Surveyed):
            return self._on_survey(event, now)
        if isinstance(event, on.Rehearsed):
            self._has_rehearsed = not self._options.replays_compile
            return self._advance(now) if self._pass else ()
        assert self._pass is not None
        match event:
            case on.FeedCopied(step):
                self._pass.copied, self._pass.step = True, step
                self._behind, self._next_report = max(0, self._job_step - step), now
                return self._advance(now)
            case on.Replayed():
                return self._on_replay(event, now)
            case on.FeedIdle():
                return self._advance(now) if self._has_news(event) else (do.Survey(brief=True),)
            case on.FeedLost(busy=True):
                return *self.unfollow(), do.Pause(_PAUSE), do.Survey(brief=False)
            case on.FeedLost(overflow=True) if self._pass.compiles:
                # No room would last through a long compilation. The next pass needs none.
                return *self.unfollow(), do.Survey(brief=False)
            case on.FeedLost(reason):
                return self._try_again(reason)
            case on.ReplayFailed():
                return self.on_failed_replay(event)

    def _on_survey(self, job: on.Surveyed, now: float) -> Answer:
        self._min_tasks, self._job_step = job.min_tasks, job.step
        if job.is_training and self._only_compiles:
            return do.ReportJoining(COMPILING, job.step), do.Rehearse()
        if not job.is_training:
            return () if self.source is not None else self.unfollow()
        if self._pass is not None:
            if self._has_rehearsed and self._pass.copied and job.step <= self._pass.step:
                return ()
            if job.step > self._pass.step and self._is_silent(now):
                return self._try_again(self._was_silent)
            return self._advance(now)
        if not job.sources:
            return do.Pause(_PAUSE), do.Survey(brief=False)
        # Joiners spread over the members, and each moves on to the next.
        source = job.sources[(self._me + self._turn) % len(job.sources)]
        self._pass = _Pass(source, job.step, compiles=not self._is_compiled)
        self._turn, self._behind, self._next_report = self._turn + 1, 0, now
        if not (self._options.replays_compile or self._has_rehearsed):
            return do.Follow(source), do.ReportJoining(COMPILING, job.step), do.Rehearse()
        return do.Follow(source), *self._advance(now)

    def _on_replay(self, event: on.Replayed, now: float) -> Answer:
        self._note_replay(event)
        this = self._pass
        assert this is not None
        if event.behind is None or not self._is_compiled:
            return self._advance(now)
        # One round's totals may always be on their way when it has replayed the last.
        if event.behind <= min(this.stretches_lost, 1) * self._options.stride:
            return ()
        replays, began, behind = this.stretch = this.stretch or (self._replays, now, event.behind)
        if self._replays - replays >= _STRETCH_REPLAYS and now - began >= _STRETCH_SECONDS:
            this.stretch = (self._replays, now, event.behind)
            this.stretches_lost = this.stretches_lost + 1 if event.behind >= behind else 0
        if this.stretches_lost < _STRETCHES:
            return self._advance(now)
        return self._give_up(
            f"it is {event.behind:,} steps behind and does not gain, with {event.seconds:.3g} s "
            f"for a replay; {self._options.wording.slow_replay}"
        )

    def _try_again(self, reason: str) -> Answer:
        orders = self.on_setback(reason)
        if not self.has_given_up:
            return *orders, do.Pause(_PAUSE * 3 ** (self._failures - 1)), do.Survey(brief=False)
        return orders if self._replays else (*orders, do.Rehearse())

    def _advance(self, now: float) -> Answer:
        assert self._pass is not None
        has_answered = self._pass.received or self._pass.copied
        if now < self._next_report or not has_answered:
            return (self.advance(),)
        self._next_report = now + _REPORT_INTERVAL
        return do.ReportJoining(self.advance().stage, self._pass.step), self.advance()

    # These serve after the admission too

    def advance(self) -> do.Advance:
        assert self._pass is not None
        stage = CATCHING_UP if self._pass.copied else COPYING
        return do.Advance(stage, self._behind, compiles=not self._replays)

    def is_near(self, rnd: on.RoundBegan) -> bool:
        """It may have been frozen or cut off on its way to begin_loop."""
        if self._pass is None or not self._pass.copied or rnd.cold:
            return False
        left = (rnd.step - self._pass.step) // self._options.stride
        return left >= 0 and (left <= _ROUNDS_LEFT or left * self._replay_seconds < _SECONDS_LEFT)

    def could_do_without_it(self, rnd: on.RoundBegan) -> bool:
        """The others would train on if it went back to catch up."""
        staying = set(rnd.sources) - set(rnd.preempted)
        must_copy = self.has_given_up or self._only_compiles or rnd.cold
        return not must_copy and len(staying) >= self._min_tasks

    def problem_in_round(
        self, event: on.Replayed | on.FeedIdle | on.FeedLost, now: float
    ) -> str | None:
        if isinstance(event, on.Replayed):
            self._note_replay(event)
        elif isinstance(event, on.FeedLost):
            return event.reason
        elif not self._has_news(event) and self._is_silent(now):
            return self._was_silent
        return None

    def on_setback(self, reason: str | None) -> tuple[do.Order, ...]:
        """No reason is given if it has been admitted without having caught up."""
        if reason is None:
            text = "it was admitted before it had caught up"
        else:
            assert self._pass is not None
            text = f"it could not follow task {self._pass.source}: {reason}"
        self._failures += 1
        if self._failures >= _TRIES:
            return self._give_up(f"it has failed {_TRIES} times to catch up, and lately {text}")
        note = do.Log(f"task {self._me} begins its join again, as {text}", warning=False)
        return note, *self.unfollow()

    def on_failed_replay(self, event: on.ReplayFailed) -> tuple[do.Order, ...]:
        return self._give_up(f"its replay of step {event.step} was aborted: {event.reason}")

    def on_difference(self, difference: str) -> tuple[do.Order, ...]:
        return self._give_up(f"{difference}. {self._options.wording.wrong_replay}")

    def _give_up(self, why: str) -> tuple[do.Order, ...]:
        self.has_given_up = True
        text = f"task {self._me} falls back on a blocking copy, for which the others wait, as {why}"
        return do.Log(text), *self.unfollow()

    def _note_replay(self, event: on.Replayed) -> None:
        assert self._pass is not None
        self._pass.step, self._pass.overdue_since = self._options.after(self._pass.step), None
        self._replays, self._replay_seconds = self._replays + 1, event.seconds
        self._behind = self._behind if event.behind is None else event.behind

    def _has_news(self, event: on.FeedIdle) -> bool:
        assert self._pass is not None
        if event.received == self._pass.received:
            return False
        self._pass.received, self._pass.overdue_since = event.received, None
        return True

    @property
    def _was_silent(self) -> str:
        return f"it was silent for {self._silence:g} s"

    def _is_silent(self, now: float) -> bool:
        assert self._pass is not None
        if self._pass.overdue_since is None:
            self._pass.overdue_since = now
        return now - self._pass.overdue_since > self._silence
