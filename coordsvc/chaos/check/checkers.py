"""One checker for each guarantee. Each yields a sentence for every violation that it finds.

They see only what clients saw, so they know a release's moment only within bounds: it came after
the last of its arrivals began, and before the first of them ended.
"""

import math
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise

from coordsvc.chaos.check.causes import left_out_without_cause
from coordsvc.chaos.record.history import BARRIERS, OK, OPEN, History, Operation, RoundView, by_task
from coordsvc_proto.limits import MAX_STEP
from coordsvc_proto.taskset import TaskSet, group_of

_MEMORY_SLACK = 1.2
_CALLS = (*BARRIERS, "drop_out", "write", "other")
# The coordinator has ended the wait: unlike a cancellation, this cannot be still on its way.
_TOLD_TO_STOP = ("UNSYNCED", "BARRIER_TIMEOUT", "BARRIER_MISMATCH", "SUPERSEDED", "PREEMPTED")


def agreement(history: History) -> Iterator[str]:
    """Every task that passes one release sees the same members, vote, payloads and step."""
    rounds = history.rounds()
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
        arrivals = by_task(calls)
        for passer in calls:
            if passer.release is not None:
                yield from _check_arrivals(passer, arrivals, replaced)
    begins = by_task(each for each in history.operations if each.kind == "begin_loop")
    for passer in {each.round.number: each for each in history.operations if each.round}.values():
        assert passer.round is not None
        for task in passer.round.members:
            if not _was_waiting(begins[task], passer, replaced):
                yield f"{passer} was released with task {task}, which was not waiting"
    yield from left_out_without_cause(history)


def rejoin_at_begin(history: History) -> Iterator[str]:
    """A task that dropped out, and its group, is in no in-round release until admitted again."""
    rounds = history.rounds()
    out_since: dict[tuple[int, int], float] = {}
    for round_number, dropped, time in _drop_outs(history):
        for task in group_of(dropped, history.group_size):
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
    rounds = sorted(history.rounds().values(), key=lambda view: view.number)
    highest = rounds[0].step if rounds else 0
    # A program may count its steps in tens or in tokens. A fault must add no longer leap.
    stride = max(
        (
            later.step - earlier.step
            for earlier, later in pairwise(rounds)
            if later.number == earlier.number + 1 and not later.joined and not later.departed
        ),
        default=1,
    )
    if history.has_parameter_servers:
        stride = MAX_STEP  # train_ps leaps by a range of indices, or to a checkpoint.
    elif history.has_windows and stride <= 1:
        stride = MAX_STEP  # No window has ended calmly, so nothing shows how long one is.
    for earlier, later in pairwise(rounds):
        gap = later.number - earlier.number  # All the members of a round may die unheard.
        if later.step > highest + gap * max(stride, 1):
            yield f"round {later.number} has step {later.step}, but none had passed step {highest}"
        if gap == 1:
            yield from _check_succession(earlier, later)
        highest = max(highest, later.step, later.rolled_back_from or 0)
    passed = [each for each in history.operations if each.round is not None]
    moments = [(each.start, 0, each) for each in passed] + [
        (each.ended, 1, each) for each in passed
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
        if late and each.outcome == OK and each.kind in _CALLS:
            yield f"{each} succeeded, after a newer incarnation had connected"


def progress(history: History) -> Iterator[str]:
    """Once faults stop and a quorum is present, every wait ends, and every task gets in."""
    if (calm := history.calm_since) is None:
        return
    finished = history.job_state == "finished"
    watched = [
        each for each in history.operations if each.start <= (history.stopped_at or math.inf)
    ]
    gone = {(each.task, each.incarnation) for each in watched if each.kind == "exit"}
    stranded = _stranded(history, watched)
    for each in watched:
        # In a job that goes on, a wait for a key, a departure or a mate may rightly last for ever.
        lacks_a_mate = each.kind == "begin_loop" and each.task in stranded
        is_due = finished or (each.kind in BARRIERS and each.start < calm and not lacks_a_mate)
        if is_due and each.outcome == OPEN and (each.task, each.incarnation) not in gone:
            yield f"{each} never ended"
    if history.job_state == "failed":
        yield f"the job failed: {history.job_reason}"
    elif history.must_finish and not finished:
        yield "the job did not come to its end"
    elif not finished:
        yield from _check_advance(history, watched, calm)


def bounded(history: History) -> Iterator[str]:
    """The coordinator's memory does not grow with the number of rounds, names or restarts."""
    if half := len(history.memory) // 2:
        # A leak raises the lowest of the late samples, and a burst does not.
        early, late = max(history.memory[:half]), min(history.memory[-max(1, half // 4) :])
        if late > early * _MEMORY_SLACK + history.memory_allowance:
            yield f"the coordinator grew from at most {early} to {late}"


def whole_groups(history: History) -> Iterator[str]:
    """Rounds, and in-round releases over all tasks, are made of whole groups."""
    size = history.group_size
    for view in history.rounds().values():
        for name in ("members", "joined", "departed", "sources", "preempted"):
            if lacking := _mates_lacking(getattr(view, name), size):
                yield f"round {view.number} splits a group: its {name} lack {lacking}"
    for calls in _uses(history, "barrier"):
        for each in calls:
            if each.release and each.use and each.use[2] is None:
                if lacking := _mates_lacking(each.release.members, size):
                    yield f"{each} was released with part of a group, without {lacking}"
                break  # `agreement` compares the others with it.
    for each in history.operations:
        if (started := each.round) is None or each.step is None or each.step >= started.step:
            continue
        if each.task in started.joined and each.task in started.sources:
            yield f"{each} reported step {each.step}, and is a source for step {started.step}"


Checker = Callable[[History], Iterator[str]]
CHECKERS: dict[str, Checker] = {
    checker.__name__.replace("_", "-"): checker
    for checker in (
        agreement,
        no_early_release,
        rejoin_at_begin,
        one_history,
        fencing,
        progress,
        bounded,
        whole_groups,
    )
}


def checkers_for(history: History) -> dict[str, Checker]:
    """Those of the guarantees that its job has."""
    has_groups = history.group_size > 1
    return {name: each for name, each in CHECKERS.items() if has_groups or each is not whole_groups}


def violations(history: History) -> dict[str, list[str]]:
    """By the name of each guarantee that does not hold."""
    found = {name: list(checker(history)) for name, checker in checkers_for(history).items()}
    return {name: sentences for name, sentences in found.items() if sentences}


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
        earliest[each.task] = min(each.ended, earliest.get(each.task, math.inf))
    return replaced


def _stopped_before(call: Operation, time: float, replaced: dict[tuple[int, int], float]) -> bool:
    told = call.outcome in _TOLD_TO_STOP and call.ended < time
    return told or replaced.get((call.task, call.incarnation), math.inf) < time


def _check_arrivals(
    passer: Operation, calls: dict[int, list[Operation]], replaced: dict[tuple[int, int], float]
) -> Iterator[str]:
    release = passer.release
    assert release is not None
    if passer.task not in release.members and not release.replayed:
        yield f"{passer} passed a release that it is no member of"
    must_wait = passer.kind != "side" and not release.replayed
    for task in release.members:
        arrivals = [
            each
            for each in calls[task]
            if each.start <= passer.ended
            and each.payload == release.payloads.get(task)
            and each.ok == (task not in release.objected)
        ]
        if not arrivals:
            yield f"{passer} was released with task {task}, which had not arrived with that vote"
        elif must_wait and all(_stopped_before(each, passer.start, replaced) for each in arrivals):
            yield f"{passer} was released with task {task}, which was no longer waiting"


def _was_waiting(
    begins: list[Operation], passer: Operation, replaced: dict[tuple[int, int], float]
) -> bool:
    assert passer.round is not None
    for index in reversed(range(bisect_right(begins, passer.ended, key=lambda each: each.start))):
        call = begins[index]
        if call.round is not None and call.round.number <= passer.round.number:
            return call.round.number == passer.round.number
        # A call that is lost before it hears of its round goes on waiting, to join a later one.
        unheard = call.round is None or call.task in call.round.joined
        if unheard and not _stopped_before(call, passer.start, replaced):
            return True
    return False


def _mates_lacking(tasks: tuple[int, ...], size: int) -> TaskSet:
    counts = Counter(task // size for task in tasks)
    split = (group_of(group * size, size) for group, count in counts.items() if count < size)
    return TaskSet.of({task for group in split for task in group}.difference(tasks))


def _stranded(history: History, watched: list[Operation]) -> set[int]:
    """Tasks that cannot be admitted, since a mate is done, or is a spare that never came."""
    known = {*range(history.num_tasks), *(each.task for each in watched)}
    available = known - {each.task for each in watched if each.left_as_done}
    return {
        task
        for task in known
        if not available.issuperset(set(group_of(task, history.group_size)) - {task})
    }


def _check_advance(history: History, watched: list[Operation], calm: float) -> Iterator[str]:
    done = {each.task for each in watched if each.left_as_done}
    passes = by_task(each for each in watched if each.ended > calm and each.outcome == OK)
    has_rounds = any(each.round for each in watched)
    excused = done | _stranded(history, watched) if has_rounds else done
    for task in sorted(set(range(history.num_tasks)) - excused):
        steps = [each.round.step for each in passes[task] if each.round]
        if has_rounds and not steps:
            yield f"task {task} got into no round after the faults stopped"
        elif has_rounds and not any(earlier < later for earlier, later in pairwise(steps)):
            yield f"task {task} did not get past step {steps[-1]} after the faults stopped"
        elif not has_rounds and not any(each.release for each in passes[task]):
            yield f"task {task} passed no barrier after the faults stopped"


def _drop_outs(history: History) -> Iterator[tuple[int, int, float]]:
    """A round, a task, and a time by which that task was known to be out of that round."""
    current: dict[tuple[int, int], int] = {}
    for each in history.operations:
        who = (each.task, each.incarnation)
        if each.round is not None:
            current[who] = each.round.number
        elif each.kind == "begin_loop":
            current.pop(who, None)  # It may have been admitted, and lost before it heard so.
        elif each.kind == "barrier" and each.use is not None:
            departed = each.release.departed if each.release else ()
            for task in (each.task,) if each.outcome == "UNSYNCED" else departed:
                yield each.use[0], task, each.ended
        elif each.kind == "drop_out" and each.outcome == OK and who in current:
            yield current[who], each.task, each.ended


def _check_succession(earlier: RoundView, later: RoundView) -> Iterator[str]:
    stayed = set(later.members) - set(later.joined)
    if stayed != set(earlier.members) - set(later.departed):
        yield f"round {later.number} does not follow from the members of round {earlier.number}"
    if stayed and set(later.sources) != stayed:
        yield f"round {later.number} takes its state from a task that was not synced"
    if later.step < earlier.step and later.rolled_back_from is None:
        yield f"round {later.number} goes back to step {later.step} without rolled_back_from"
