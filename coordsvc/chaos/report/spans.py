"""What each worker was doing at each moment, as its own calls and its peers' releases show."""

import math
from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Literal

from coordsvc.chaos.record.history import OK, OPEN, UNCERTAIN, History, Operation, by_task
from coordsvc.launch.groups import group_of

State = Literal["computing", "waiting", "joining", "unsynced", "dead"]
_WAITS = ("begin_loop", "barrier", "setup")
_JOIN = "join: "  # Begins the name of a peer wait that is a joiner's work in the background.
_LOG_DELAY = 0.005  # A loss is logged after the release that it brings about is sent.


@dataclass(frozen=True, slots=True)
class Span:
    start: float
    end: float
    state: State
    detail: str
    incarnation: int = 0
    round: int = 0


def spans(history: History, end: float) -> dict[int, list[Span]]:
    """For each task, from 0 until it is done or the run ends."""
    left_out = _left_out(history)
    has_rounds = any(each.round for each in history.operations)
    operations = by_task(history.operations)
    found = {}
    for task in sorted({*range(history.num_tasks), *operations}):
        row = _Row(left_out, has_rounds)
        for _, life in groupby(
            sorted(operations[task], key=lambda each: each.incarnation),
            key=lambda each: each.incarnation,
        ):
            row.add_life(list(life))
        waits = [each for each in operations[task] if each.peer_wait]
        joins = [each for each in waits if each.peer_wait and each.peer_wait.startswith(_JOIN)]
        with_joins = _with_peer_waits(row.finish(end), joins, "unsynced")
        found[task] = list(_with_peer_waits(with_joins, waits, "computing"))
    return found


def thinned(row: list[Span], width: float) -> Iterator[Span]:
    """Sums up the computing and the waiting within each stretch of `width` seconds."""

    def stretch(span: Span) -> float:
        brief = span.state in ("computing", "waiting") and span.end - span.start < width
        return span.start // width if brief else -1 - span.start

    for _, group in groupby(row, key=stretch):
        first, *rest = group
        if len(rest) < 2:
            yield from (first, *rest)
            continue
        work = sum(each.end - each.start for each in (first, *rest) if each.state == "computing")
        detail = f"added up over rounds {first.round} to {rest[-1].round}"
        middle = first.start + work
        yield replace(first, end=middle, state="computing", detail=detail)
        yield replace(first, start=middle, end=rest[-1].end, state="waiting", detail=detail)


def _with_peer_waits(row: Iterable[Span], waits: list[Operation], state: State) -> Iterator[Span]:
    """Takes them out of that state. They come from any thread, so they may overlap anything."""
    upcoming = deque(waits)
    begun: list[Operation] = []
    for span in row:
        while upcoming and upcoming[0].start < span.end:
            begun.append(upcoming.popleft())
        if span.state != state:
            yield span
            continue
        # A wait that its process's death cut short has no end, and must not reach a later life.
        begun = [e for e in begun if e.ended > span.start and e.incarnation >= span.incarnation]
        time = span.start
        for wait in begun:
            if wait.incarnation == span.incarnation and (end := min(wait.ended, span.end)) > time:
                if wait.start > time:
                    yield replace(span, start=time, end=(time := wait.start))
                yield _in_wait(replace(span, start=time, end=(time := end)), wait.peer_wait or "")
        if time < span.end:
            yield replace(span, start=time)


def _in_wait(span: Span, what: str) -> Span:
    if what.startswith(_JOIN):
        return replace(span, state="joining", detail=what.removeprefix(_JOIN))
    return replace(span, state="waiting", detail=f"for its peers, in a {what}")


def _left_out(history: History) -> dict[tuple[int, int], float]:
    """By task and round, when the coordinator or a peer first said that it was out."""
    found: dict[tuple[int, int], float] = {}
    starts = history.round_starts()
    for event in history.events:
        index = bisect_right(starts, event.time - _LOG_DELAY, key=lambda start: start[0])
        if index and event.event in ("lost", "dropped_out") and event.task is not None:
            for task in group_of(event.task, history.group_size):
                found.setdefault((task, starts[index - 1][1].number), event.time)
    for each in history.operations:
        if each.kind == "side":  # Its absentees may have left a later round.
            continue
        number, departed = each.departures
        for task in departed:
            found[task, number] = min(each.ended, found.get((task, number), math.inf))
    return found


class _Row:
    """Each change lasts until the next. A later incarnation cuts short the one before it."""

    def __init__(self, left_out: dict[tuple[int, int], float], has_rounds: bool) -> None:
        self._left_out = left_out
        self._has_rounds = has_rounds
        self._changes = [Span(0, 0, "dead", "starting")]
        self._done_at = math.inf

    def add_life(self, life: list[Operation]) -> None:
        while len(self._changes) > 1 and self._changes[-1].start >= life[0].start:
            self._changes.pop()
        self._who, self._round, self._done_at = life[0], 0, math.inf
        self._out_at = 0.0 if self._has_rounds else math.inf
        exit_at = min((each.start for each in life if each.kind == "exit"), default=math.inf)
        self._change(life[0].start, "computing", "", "has connected, and is in no round yet")
        ending = "down, or starting again"
        for each in life:
            if each.kind in _WAITS:
                self._wait(each)
            elif each.kind == "drop_out":
                self._out_at = min(self._out_at, each.start)
            elif each.kind == "leave":
                ending = f"left as {each.name}" + (f": {each.error}" if each.error else "")
                if each.left_as_done:
                    self._done_at = each.start
        self._catch_up(exit_at)
        if exit_at < math.inf:
            self._changes.append(Span(exit_at, 0, "dead", ending, self._who.incarnation))

    def finish(self, end: float) -> list[Span]:
        end = min(end, self._done_at)
        ends = [min(each.start, end) for each in self._changes[1:]] + [end]
        whole = (replace(each, end=to) for each, to in zip(self._changes, ends, strict=True))
        return [each for each in whole if each.end > each.start]

    def _wait(self, call: Operation) -> None:
        if call.waits_from is None:
            return
        outcome = "" if call.outcome in (OK, OPEN) else f"; then: {call.error or call.outcome}"
        at = f"at {call.name}{outcome}"
        self._change(call.waits_from, "waiting", at, f"waiting {at}")
        if call.end is None:
            return
        self._catch_up(call.end)
        if call.round is not None:
            self._round = call.round.number
            self._out_at = self._left_out.get((call.task, self._round), math.inf)
        elif call.outcome in ("UNSYNCED", UNCERTAIN, "PREEMPTED", "SUPERSEDED"):
            self._out_at = min(self._out_at, call.end)
        after = f"after {call.name}"
        self._change(call.end, "computing", after, after)

    def _change(self, time: float, state: State, detail: str, detail_if_out: str) -> None:
        self._catch_up(time)
        if time >= self._out_at:
            state, detail = "unsynced", detail_if_out
        self._changes.append(Span(time, 0, state, detail, self._who.incarnation, self._round))

    def _catch_up(self, time: float) -> None:
        """The others may have gone on while it computed, waited or was frozen."""
        last = self._changes[-1]
        if last.state in ("computing", "waiting") and last.start < self._out_at < time:
            detail = f"left out {last.detail}"
            self._changes.append(replace(last, start=self._out_at, state="unsynced", detail=detail))
