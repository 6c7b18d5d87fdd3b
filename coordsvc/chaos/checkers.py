"""One checker for each guarantee. Each yields a sentence for every violation that it finds.

They see only what clients saw, so they know a release's moment only within bounds: it came after
the last of its arrivals began, and before the first of them ended.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise

from coordsvc.chaos.history import CANCELLED, OK, OPEN, History, Operation, RoundView

_MEMORY_SLACK = 1.2
# The coordinator has ended the wait: unlike a cancellation, this cannot be still on its way.
_TOLD_TO_STOP = ("UNSYNCED", "BARRIER_TIMEOUT", "BARRIER_MISMATCH", "SUPERSEDED", "PREEMPTED")


def agreement(history: History) -> Iterator[str]:
    """Every task that passes one release sees the same members, vote, payloads and step."""
    rounds = _rounds(history)
    for each in history.operations:
        if each.round is not None and each.round != rounds[each.round.number]:
            yield f"{each} saw {each.round}, and another task {rounds[each.round.number]}"
    for calls in _uses(history, "barrier", "side"):
        passed = [each for each in calls if each.release is not None]
        for first, second in pairwise(passed):
            if first.release != second.release:
                yield f"{first} saw {first.release}, and {second} saw {second.release}"
        timed_out = [each for each in calls if each.outcome == "BARRIER_TIMEOUT"]
        if passed and timed_out and passed[0].kind == "barrier":
            yield f"{passed[0]} passed, and {timed_out[0]} timed out"
    for calls in _uses(history, "setup"):
        # After restarts a use can release again, and clients cannot tell which release is which.
        if all(each.incarnation == 1 for each in calls):
            fresh = [each for each in calls if each.release and not each.release.replayed]
            for first, second in pairwise(fresh):
                assert first.release is not None
                if second.task in first.release.members and first.release != second.release:
                    yield f"{first} saw {first.release}, and {second} saw {second.release}"


def no_early_release(history: History) -> Iterator[str]:
    """Each member had arrived and was still waiting, and no synced task was left out."""
    replaced = _replaced_at(history)
    for calls in _uses(history, "barrier", "side", "setup"):
        for passer in calls:
            if passer.release is not None:
                yield from _check_arrivals(passer, calls, replaced)
    begins = [each for each in history.operations if each.kind == "begin_loop"]
    for passer in {each.round.number: each for each in begins if each.round}.values():
        assert passer.round is not None
        assert passer.end is not None
        waiting = {
            each.task
            for each in begins
            if each.start <= passer.end
            and (each.round is None or each.round.number >= passer.round.number)
            and not _stopped_before(each, passer.start, replaced)
        }
        for task in set(passer.round.members) - waiting:
            yield f"{passer} was released with task {task}, which was not waiting"
    yield from _check_causes(history)


def rejoin_at_begin(history: History) -> Iterator[str]:
    """A task that dropped out is in no in-round release until begin_loop admits it."""
    rounds = _rounds(history)
    out_since: dict[tuple[int, int], float] = {}
    for round_number, task, time in _drop_outs(history):
        out_since[round_number, task] = min(time, out_since.get((round_number, task), math.inf))
    for each in history.operations:
        if each.kind == "barrier" and each.release and each.use:
            for task in each.release.members:
                if out_since.get((each.use[0], task), math.inf) < each.start:
                    yield f"{each} has task {task} as a member, which had dropped out"
    for round_number, task in out_since:
        following = rounds.get(round_number + 1)
        if following and task in following.members and task not in following.joined:
            yield f"task {task} dropped out of round {round_number}, and was never admitted again"


def one_history(history: History) -> Iterator[str]:
    """Rounds form one sequence, no step is skipped, and none is repeated unannounced."""
    rounds = sorted(_rounds(history).values(), key=lambda view: view.number)
    highest = rounds[0].step if rounds else 0
    for earlier, later in pairwise(rounds):
        gap = later.number - earlier.number  # All the members of a round may die unheard.
        if later.step > highest + gap:
            yield f"round {later.number} has step {later.step}, but none had passed step {highest}"
        if gap == 1:
            yield from _check_succession(earlier, later)
        highest = max(highest, later.step, later.rolled_back_from or 0)
    passed = [each for each in history.operations if each.round is not None]
    moments = [(each.start, 0, each) for each in passed] + [
        (_end(each), 1, each) for each in passed
    ]
    latest = 0
    for _, is_end, each in sorted(moments, key=lambda moment: moment[:2]):
        assert each.round is not None
        if is_end:
            latest = max(latest, each.round.number)
        elif each.round.number <= latest:
            yield f"{each} got round {each.round.number}, after round {latest} had begun"


def fencing(history: History) -> Iterator[str]:
    """A superseded incarnation changes nothing."""
    connects = [(e.task, e.incarnation) for e in history.operations if e.kind == "connect"]
    if len(set(connects)) < len(connects):
        yield "two processes were given the same task id and incarnation"
    replaced = _replaced_at(history)
    for each in history.operations:
        late = each.start > replaced.get((each.task, each.incarnation), math.inf)
        if late and each.outcome == OK and each.kind != "connect":
            yield f"{each} succeeded, after a newer incarnation had connected"


def progress(history: History) -> Iterator[str]:
    """Once faults stop and a quorum is present, every wait ends."""
    for each in history.operations:
        if each.outcome == OPEN and (each.task, each.incarnation) not in history.killed:
            yield f"{each} never ended"
    if not history.job_is_over:
        yield "the job did not come to its end"


def bounded(history: History) -> Iterator[str]:
    """The coordinator's memory does not grow with the number of rounds, names or restarts."""
    half = len(history.memory) // 2
    if half:
        early, late = max(history.memory[:half]), history.memory[-1]
        if late > early * _MEMORY_SLACK:
            yield f"the coordinator grew from at most {early} to {late}"


CHECKERS: dict[str, Callable[[History], Iterator[str]]] = {
    checker.__name__.replace("_", "-"): checker
    for checker in (
        agreement,
        no_early_release,
        rejoin_at_begin,
        one_history,
        fencing,
        progress,
        bounded,
    )
}


def violations(history: History) -> dict[str, list[str]]:
    """By the name of each guarantee that does not hold."""
    found = {name: list(checker(history)) for name, checker in CHECKERS.items()}
    return {name: sentences for name, sentences in found.items() if sentences}


def _end(operation: Operation) -> float:
    return math.inf if operation.end is None else operation.end


def _rounds(history: History) -> dict[int, RoundView]:
    return {each.round.number: each.round for each in history.operations if each.round}


def _uses(history: History, *kinds: str) -> Iterable[list[Operation]]:
    calls = defaultdict(list)
    for each in history.operations:
        if each.kind in kinds:
            calls[each.kind, each.use].append(each)
    return calls.values()


def _replaced_at(history: History) -> dict[tuple[int, int], float]:
    """For each incarnation, a time by which a later one had connected."""
    connects = [each for each in history.operations if each.kind == "connect"]
    replaced, earliest = {}, dict[int, float]()
    for each in sorted(connects, key=lambda each: -each.incarnation):
        replaced[each.task, each.incarnation] = earliest.get(each.task, math.inf)
        earliest[each.task] = min(_end(each), earliest.get(each.task, math.inf))
    return replaced


def _stopped_before(call: Operation, time: float, replaced: dict[tuple[int, int], float]) -> bool:
    told = call.outcome in _TOLD_TO_STOP and _end(call) < time
    return told or replaced.get((call.task, call.incarnation), math.inf) < time


def _check_arrivals(
    passer: Operation, calls: list[Operation], replaced: dict[tuple[int, int], float]
) -> Iterator[str]:
    release = passer.release
    assert release is not None
    if passer.task not in release.members and not release.replayed:
        yield f"{passer} passed a release that it is no member of"
    must_wait = passer.kind != "side" and not release.replayed
    for task in release.members:
        arrivals = [
            each
            for each in calls
            if each.task == task
            and each.start <= _end(passer)
            and each.payload == release.payloads.get(task)
            and each.ok == (task not in release.objected)
        ]
        if not arrivals:
            yield f"{passer} was released with task {task}, which had not arrived with that vote"
        elif must_wait and all(_stopped_before(each, passer.start, replaced) for each in arrivals):
            yield f"{passer} was released with task {task}, which was no longer waiting"


def _check_causes(history: History) -> Iterator[str]:
    """A task is left out only if something has happened to it."""
    if any(each.excludes for each in history.operations):
        return
    excused = history.disturbed | {
        each.task
        for each in history.operations
        if each.kind == "drop_out"
        or each.outcome in (CANCELLED, "PREEMPTED")
        or each.incarnation > 1
    }
    for each in history.operations:
        if (seen := each.release or each.round) is not None:
            for task in set(seen.departed) - excused:
                yield f"{each} was released without task {task}, which had no cause to drop out"


def _drop_outs(history: History) -> Iterator[tuple[int, int, float]]:
    """A round, a task, and a time by which that task was known to be out of that round."""
    current: dict[tuple[int, int], int] = {}
    for each in history.operations:
        who = (each.task, each.incarnation)
        if each.round is not None:
            current[who] = each.round.number
        elif each.kind == "barrier" and each.use is not None:
            departed = each.release.departed if each.release else ()
            for task in (each.task,) if each.outcome == "UNSYNCED" else departed:
                yield each.use[0], task, _end(each)
        elif each.kind == "drop_out" and each.outcome == OK and who in current:
            yield current[who], each.task, _end(each)


def _check_succession(earlier: RoundView, later: RoundView) -> Iterator[str]:
    stayed = set(later.members) - set(later.joined)
    if stayed != set(earlier.members) - set(later.departed):
        yield f"round {later.number} does not follow from the members of round {earlier.number}"
    if stayed and set(later.sources) != stayed:
        yield f"round {later.number} takes its state from a task that was not synced"
    if later.step < earlier.step and later.rolled_back_from is None:
        yield f"round {later.number} goes back to step {later.step} without rolled_back_from"
