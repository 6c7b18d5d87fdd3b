"""Work that every task sets off once must not add up to O(N^2). It is counted, not timed."""

import gc
import sys
from collections import OrderedDict

import pytest

from coordsvc_client import BarrierMismatch, BarrierTimeout
from coordsvc_proto.taskset import TaskSet
from tests.scenarios.story import Story, raised

TASKS = 100
LINEAR = 10 * TASKS


@pytest.fixture
def work(monkeypatch, story):
    """The size of each task set that the core builds from now on."""
    sizes = []
    of, combine, handle = TaskSet.of, TaskSet._combine, story.core.handle

    def counted_of(ids):
        ids = list(ids)
        sizes.append(len(ids))
        return of(ids)

    def counted_combine(first, second, keep):
        sizes.append(len(first.bounds) + len(second.bounds))
        return combine(first, second, keep)

    def counted_handle(event, now):
        with monkeypatch.context() as patches:
            patches.setattr(TaskSet, "of", counted_of)
            patches.setattr(TaskSet, "_combine", counted_combine)
            return handle(event, now)

    monkeypatch.setattr(story.core, "handle", counted_handle)
    return sizes


OWN_TIMEOUTS = {
    "set-up": lambda task: task.barrier("ready", timeout=10),
    "quorum": lambda task: task.begin_loop(quorum_timeout=10),
    "side": lambda task: task.do(task.round.side_barrier("upload", timeout=10)),
}


@pytest.mark.parametrize("retry", [False, True])
@pytest.mark.parametrize("kind", OWN_TIMEOUTS)
def test_calls_that_time_out_in_turn_blame_only_the_absent_task(story, work, kind, retry):
    _, *tasks = story.running(TASKS) if kind == "side" else story.connected(TASKS)
    calls = []
    for task in tasks:
        calls.append(OWN_TIMEOUTS[kind](task))
        story.wait(1 / 64)
    story.wait(10 - TASKS / 64)
    work.clear()
    for task, call in zip(tasks, calls, strict=True):
        story.wait(1 / 64)
        assert raised(call, BarrierTimeout).missing == (0,)
        if retry:
            OWN_TIMEOUTS[kind](task)
    assert sum(work) < LINEAR


def test_late_arrivals_after_a_timeout(story, work):
    first, *late = story.running(TASKS)
    first.barrier("sync", timeout=0)
    work.clear()
    for task in late[::2] + late[1::2]:
        raised(task.barrier("sync"), BarrierTimeout)
    assert sum(work) < LINEAR


def test_watches_for_departures_from_several_rounds(story, work):
    tasks = story.running(TASKS)
    rounds = [[task.round for task in tasks]]
    for rejoining in tasks[-2:]:
        rejoining.drop_out()
        story.next_round(rejoining, *(task for task in tasks if task is not rejoining))
        rounds.append([task.round for task in tasks])
    work.clear()
    for task in tasks[:-2]:
        watches = [task.do(each[task.task_id].wait_departure()) for each in rounds]
        assert [each.result for each in watches[:2]] == [(TASKS - 2, TASKS - 1), (TASKS - 1,)]
        assert watches[2].pending
    assert sum(work) < LINEAR


HELD_BY_GRACE = {
    "release": lambda task: task.barrier("sync"),
    "barrier mismatch": lambda task: task.barrier(f"sync {task.task_id % 2}"),
    "step mismatch": lambda task: task.begin_loop(step=task.task_id % 2),
}


@pytest.mark.parametrize("kind", HELD_BY_GRACE)
def test_tasks_that_return_in_turn_from_their_grace(story, kind):
    looks = []

    class Counted(int):
        def __hash__(self):
            looks.append(self)
            return super().__hash__()

    last, *tasks = story.running(TASKS)
    calls = [HELD_BY_GRACE[kind](task) for task in tasks]
    for task in tasks:
        task.disconnect()
    calls.append(HELD_BY_GRACE[kind](last))
    roster = story.core._jobs["job"].roster
    # Other tables pass over the slots of the tasks that are back. That is in C, and calls nothing.
    assert isinstance(roster.in_grace, OrderedDict)
    roster.in_grace = OrderedDict.fromkeys(map(Counted, roster.in_grace))
    looks.clear()
    for task in tasks:
        assert calls[-1].pending
        task.reconnect()
    for call in calls:
        assert call.result if kind == "release" else raised(call, BarrierMismatch)
    assert 0 < len(looks) < LINEAR


def lines_of_the_core(story, action):
    """How many it runs for that action."""
    lines, handle = 0, story.core.handle

    def count(frame, event, argument):
        nonlocal lines
        lines += event == "line"
        return count

    def counted_handle(event, now):
        gc.disable()  # Or finalizers of other tests' objects would be counted.
        outer = sys.gettrace()
        sys.settrace(count)
        try:
            return handle(event, now)
        finally:
            sys.settrace(outer)
            gc.enable()

    story.core.handle = counted_handle
    action()
    story.core.handle = handle
    return lines


def lines_for_a_status(tasks, *, brief):
    story, answers = Story(), []
    joiner, *waiting, _ = members = story.running(tasks)
    for task in members:
        task.report({"loss": 1.0}, step=0)
    joiner = story.restart(joiner)
    for task in waiting:
        task.barrier("sync")
    lines = lines_of_the_core(story, lambda: answers.append(joiner.status(brief=brief).result))
    assert answers[0].synced == tasks - 1
    return lines


@pytest.mark.parametrize("brief", [True, False])
def test_only_a_brief_status_costs_the_same_at_any_size(brief):
    small, large = (lines_for_a_status(each, brief=brief) for each in (4, TASKS))
    assert large == small if brief else large > small + TASKS


def lines_with_incomplete_groups(groups, group_size):
    """For a round of one group, and then for an arrival, beside groups that lack two tasks."""
    story = Story()
    members = story.running(group_size, max_tasks=(1 + groups) * group_size, group_size=group_size)
    for task_id in range(group_size, (1 + groups) * group_size):
        if task_id % group_size > 1:
            story.connect(task_id).begin_loop(quorum_timeout=60)
    joiner = story.connect(group_size)
    a_round = lines_of_the_core(story, lambda: story.next_round(*members))
    return a_round, lines_of_the_core(story, joiner.begin_loop)


def test_incomplete_groups_add_nothing_to_a_round_or_an_arrival():
    a_round, an_arrival = lines_with_incomplete_groups(2, 4)
    assert lines_with_incomplete_groups(TASKS // 2, 4) == (a_round, an_arrival)
    assert lines_with_incomplete_groups(2, TASKS // 2)[1] == an_arrival
