"""Every decision that a member makes inside a window. It does no I/O, and has no clock.

A window is one step of the shared rounds. When its round fails, the next goes on from the same
inner step, with the same delta if that has been taken. So a member's work lasts for as long as it
stays a member.
"""

from dataclasses import dataclass
from typing import NamedTuple

from coordsvc_client.jax._diloco.options import DilocoOptions
from coordsvc_client.jax._lockstep import events as on

# The second compiles again if the first has changed where the arrays lie.
_STEPS_THAT_COMPILE = 2
# Of work given to the device ahead of time, which a save at a preemption would have to wait for.
_MOST_QUEUED_SECONDS = 2.0
# In steps of the member that sets the pace. Or one that is just as fast would lose its last step.
_TOLERANCE = 0.5
# One that is nearly as fast as the fastest skips nothing. Or after a pause that all share, as for
# an evaluation, each would take itself to be behind the others.
_SLOWER_FROM = 1.05


@dataclass(frozen=True)
class RunInner:
    index: int
    batch: int
    waits: bool
    """For the result. Otherwise the next call overlaps the device's work."""


@dataclass(frozen=True)
class TakeDelta:
    """And begin to average it."""

    fragment: int
    weight: int


@dataclass(frozen=True)
class AwaitAverage:
    """And propose the state that follows from it."""

    next_batch: int


Move = RunInner | TakeDelta | AwaitAverage


class Progress(NamedTuple):
    """On each member's card."""

    position: int
    """The index of its next inner step."""
    step_seconds: float | None = None
    batches_end: int | None = None
    """Of the batch numbers that it has for this window, if it has begun."""


class _Stopwatch:
    """The mean time of an inner step, in this window or else in the last."""

    def __init__(self) -> None:
        self.mean: float | None = None
        self._untimed = _STEPS_THAT_COMPILE
        self._steps, self._seconds, self._queued = 0, 0.0, 0

    @property
    def needs_a_reading(self) -> bool:
        return self.mean is None or self._queued * self.mean >= _MOST_QUEUED_SECONDS

    def on_step(self, seconds: float, *, waited: bool) -> None:
        if self._untimed:
            self._untimed -= 1
            return
        self._steps, self._seconds = self._steps + 1, self._seconds + seconds
        self._queued = 0 if waited else self._queued + 1
        if waited:
            self.mean = self._seconds / self._steps

    def on_commit(self) -> None:
        self._steps, self._seconds, self._queued = 0, 0.0, 0


class Windows:
    def __init__(self, task_id: int, options: DilocoOptions) -> None:
        self.has_advanced = False
        """Some member has run inner steps since cards were last exchanged."""
        self._me = task_id
        self._options = options
        self._stopwatch = _Stopwatch()
        self._unmerged = [0] * options.fragments
        """This member's own steps in each fragment."""
        self._paces: dict[int, float | None] = {}
        """From the latest ballots."""
        self._furthest: dict[int, int] = {}
        self._is_newcomer = False
        # In this window:
        self._batches: range | None = None
        self._index = self._steps_run = 0
        self._has_delta = False
        # In this round:
        self._start = self._next_batch = 0
        self._members: dict[int, Progress] = {}
        self._released = 0.0
        """When the last barrier let the members go."""
        self._leader: tuple[int, float] | None = None
        """The index and the step time of the member with which this one is to arrive."""

    @property
    def step_seconds(self) -> float | None:
        return self._stopwatch.mean

    @property
    def progress(self) -> Progress:
        if self._batches is None:
            return Progress(self._start, self.step_seconds)
        return Progress(self._index, self.step_seconds, self._batches.stop)

    def observe(self, event: on.Event, now: float) -> bool:
        """Takes every event of the rounds. True if this member must discard its own work."""
        if isinstance(event, on.RoundBegan | on.CardsExchanged | on.ReportsExchanged):
            self._released = now
        match event:
            case on.RoundBegan():
                self._start = event.step
                self._members = {x: Progress(event.step, self._paces.get(x)) for x in event.members}
                if self._me not in event.sources:
                    # The model has gone on without it, or its batch numbers may be another's now.
                    self._discard(is_newcomer=not event.cold)
                    return True
            case on.CardsExchanged():
                self._on_cards(event)
            case on.Voted():
                self._paces = {task: each.step_seconds for task, each in event.ballots.items()}
            case on.Restored() | on.FeedCopied():
                self._discard(is_newcomer=False)
                return True
        return False

    def begin(self, next_batch: int) -> None:
        """Those that have no batch numbers yet share a block, above all that are in use."""
        ends = {task: each.batches_end for task, each in self._members.items()}
        fresh = [task for task, end in ends.items() if end is None]
        first = max([next_batch, *filter(None, ends.values())])
        self._next_batch = first + (self._end - self._start) * len(fresh)
        if self._batches is None:
            self._batches = range(first + fresh.index(self._me), self._next_batch, len(fresh))
            self._index = self._start
        self._leader = self._first_to_arrive()

    def next(self, now: float) -> Move:
        assert self._batches is not None
        boundary = self._end - (0 if self._has_delta else self._options.delay)
        self._index = max(self._index, self._index_by_the_clock(now, boundary))
        if self._index < boundary:
            timed = self._leader is not None or self._stopwatch.needs_a_reading
            batch = self._batches[self._index - self._start]
            return RunInner(self._index, batch, timed or self._index == boundary - 1)
        if self._has_delta:
            return AwaitAverage(self._next_batch)
        self._has_delta, fragment = True, self._options.fragment_at(self._start)
        return TakeDelta(fragment, self._unmerged[fragment])

    def on_step(self, move: RunInner, seconds: float) -> None:
        self._index, self._steps_run = move.index + 1, self._steps_run + 1
        self._unmerged = [each + 1 for each in self._unmerged]
        self._stopwatch.on_step(seconds, waited=move.waits)

    def on_commit(self) -> None:
        self._unmerged[self._options.fragment_at(self._start)] = 0
        self._stopwatch.on_commit()
        self._end_window(is_newcomer=False)

    @property
    def _end(self) -> int:
        return self._options.after(self._start)

    def _on_cards(self, event: on.CardsExchanged) -> None:
        said = {task: card.progress for task, card in event.cards.items()}
        self._members = {
            task: Progress(*said.get(task) or (self._start, None, None))
            for task in event.release.members
        }
        gains = {
            task: each.position
            for task, each in self._members.items()
            if each.position > max(self._start, self._furthest.get(task, 0))
        }
        self.has_advanced, self._furthest = bool(gains), self._furthest | gains

    def _first_to_arrive(self) -> tuple[int, float] | None:
        """A newcomer starts late, so it too runs only the steps for which there is time."""
        if self._options.pace == "equal" and not self._is_newcomer:
            return None
        others = [
            (each.position, each.step_seconds)
            for task, each in self._members.items()
            if each.step_seconds and task != self._me
        ]
        first = min(others, key=lambda each: (self._end - each[0]) * each[1], default=None)
        if first is None or self._is_newcomer or self.step_seconds is None:
            return first
        return first if self.step_seconds > _SLOWER_FROM * first[1] else None

    def _index_by_the_clock(self, now: float, boundary: int) -> int:
        """Where the leader should be now, or the boundary if another step would make it wait."""
        if self._leader is None:
            return self._start
        index, seconds = self._leader
        reached = index + (now - self._released) / seconds
        is_late = reached + (self.step_seconds or seconds) / seconds > boundary + _TOLERANCE
        # Without a step in each window, nothing would show that a slow member has recovered.
        if is_late and (self._steps_run or self._is_newcomer):
            return boundary
        return min(int(reached), boundary - 1)

    def _discard(self, *, is_newcomer: bool) -> None:
        self._unmerged = [0] * self._options.fragments
        self._end_window(is_newcomer=is_newcomer)

    def _end_window(self, *, is_newcomer: bool) -> None:
        self._batches, self._steps_run, self._has_delta = None, 0, False
        self._is_newcomer = is_newcomer
