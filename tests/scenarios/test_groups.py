"""Groups: tasks that are admitted, and drop out, as one."""

from dataclasses import replace

import pytest

from coordsvc.chaos.check.checkers import progress
from coordsvc.chaos.check.verdict import Verdict
from coordsvc.chaos.record.history import Fault
from coordsvc.cli.status_text import describe_job
from coordsvc.core import Refused
from coordsvc.server.web import page
from coordsvc_client import (
    BarrierMismatch,
    BarrierTimeout,
    InvalidRequest,
    JobFinished,
    Preempted,
    Unsynced,
)
from coordsvc_proto import messages as m
from tests.scenarios.story import GRACE, JOIN_TIMEOUT, raised
from tests.scenarios.test_ending_a_round import end, go_on, looping, places
from tests.scenarios.test_launchers import absences

PAIRS = {"group_size": 2}


def states(story):
    return [task.state for task in story.status().tasks.values()]


def cold_again(story, count, **sizes):
    """A job of pairs that has had a round, and whose tasks have all dropped out."""
    tasks = story.running(count, **PAIRS, **sizes)
    for task in tasks:
        task.drop_out()
    return tasks


def without_groups(story, monkeypatch):
    """The coordinator neither reads nor sends a group size. Returns the requests that it gets."""
    seen, over_the_wire = [], story.over_the_wire

    def carry(frame):
        if isinstance(body := over_the_wire(frame), m.Call):
            seen.append(type(body.request))
        return replace(body, group_size=1) if isinstance(body, m.Hello | m.Welcome) else body

    monkeypatch.setattr(story, "over_the_wire", carry)
    return seen


# Connecting


def test_a_client_knows_its_place(story):
    def place(actor):
        return actor.client.group_size, actor.client.group, actor.client.group_rank

    assert place(story.connected(6, group_size=3)[5]) == (3, 1, 2)
    assert place(story.observer()) == (3, None, None)
    assert (story.status().group_size, story.status().min_tasks) == (3, 3)


def test_without_groups_each_task_is_its_own(story):
    _, b = story.connected(2)
    assert (b.client.group_size, b.client.group, b.client.group_rank) == (1, 1, 0)
    assert story.status().group_size == 1


@pytest.mark.parametrize(("job_has", "task_has"), [(2, 1), (1, 2), (2, 4)])
def test_a_task_with_another_group_size_is_refused_and_replaces_nobody(story, job_has, task_has):
    story.running(4, group_size=job_has)
    refused = story.connect(1, group_size=task_has).connecting
    said = f"has group_size = {task_has}, but job 'job' has group_size = {job_has}"
    assert "COORDSVC_GROUP_SIZE" in str(raised(refused, InvalidRequest, said))
    assert story.status().synced == 4


@pytest.mark.parametrize("size", ["num_tasks", "min_tasks", "max_tasks"])
def test_sizes_must_count_whole_groups(story, size):
    sizes = {"num_tasks": 4, "min_tasks": 2, "max_tasks": 6}
    sizes[size] += 1
    refused = story.connect(0, **sizes, **PAIRS).connecting
    raised(refused, InvalidRequest, f"{size} = {sizes[size]} is no multiple of group_size = 2")
    assert isinstance(story.status(), Refused)


def test_a_task_leaves_a_coordinator_that_has_no_groups(story, monkeypatch):
    without_groups(story, monkeypatch)
    refused = story.connect(0, num_tasks=2, **PAIRS).connecting
    raised(refused, InvalidRequest, "upgrade the coordinator")
    assert states(story) == ["failed"]
    assert "group_size = 2" in story.status().tasks[0].last_error


def test_nothing_is_asked_of_such_a_coordinator_if_it_takes_over(story, monkeypatch):
    a, b = story.running(2, **PAIRS)
    waiting = a.barrier("sync")
    requests = without_groups(story, monkeypatch)
    story.restart_coordinator()
    raised(waiting, InvalidRequest, "upgrade the coordinator")
    raised(b.barrier("sync"), InvalidRequest, "upgrade the coordinator")
    assert (requests, states(story)) == ([m.Leave] * 2, ["failed"] * 2)


def test_a_brief_status_has_the_tasks_of_the_caller_s_group_that_have_connected(story):
    tasks = [story.connect(id_, num_tasks=6, group_size=3) for id_ in (0, 5, 3)]
    story.restart(tasks[2], num_tasks=6, group_size=3)
    status = tasks[1].status(brief=True).result
    assert [(id_, each.incarnation) for id_, each in status.tasks.items()] == [(3, 2), (5, 1)]
    assert status.group_size == 3


@pytest.mark.parametrize("size", [1, 2])
def test_the_status_and_its_page_show_groups_only_if_there_are_any(story, size):
    story.running(4, group_size=size)
    story.observer()
    text, html = describe_job(story.status()), page.describe_job(story.status())
    assert ("groups of" in text, "groups of" in html) == (size > 1,) * 2
    second_column = [line.split()[1] for line in text.splitlines()[2:]]
    assert (second_column == ["GROUP", "0", "0", "1", "1", "-"]) == (size > 1)
    assert ("<td>3</td><td>1</td>" in html) == (size > 1)


# Admission


def test_an_incomplete_group_waits_across_releases_until_it_is_whole(story):
    a, b, c, d = story.running(4, **PAIRS)
    d.kill()
    story.wait(GRACE)
    waiting = c.begin_loop()
    for _ in range(2):
        assert story.next_round(a, b).members == (0, 1)
    assert story.status().waits == (
        "'begin_loop' has task 2 and waits for tasks 0-1 to finish round 3; "
        "the groups of task 2 lack task 3",
    )
    d = story.connect(3)
    assert story.status().tasks[3].holding_up == "begin_loop"
    rnd = story.next_round(d, a, b)
    assert (rnd.members, rnd.joined, rnd.sources) == ((0, 1, 2, 3), (2, 3), (0, 1))
    assert waiting.result.number == rnd.number


def test_a_group_stops_counting_when_one_of_it_stops_waiting(story):
    a, b, c, d = story.running(4, **PAIRS)
    c.drop_out()
    waiting = c.begin_loop()
    d.cancel(d.begin_loop())
    assert story.next_round(a, b).members == (0, 1)
    assert waiting.pending


def test_incomplete_groups_do_not_make_up_min_tasks(story):
    a, b, c, d, e, _ = story.running(6, min_tasks=4, **PAIRS)
    c.drop_out()
    e.drop_out()
    calls = [task.begin_loop() for task in (a, b, c, e)]
    assert all(call.pending for call in calls)
    assert "2 more to make min_tasks = 4" in story.status().waits[0]
    assert "the groups of tasks 2, 4 lack tasks 3, 5" in story.status().waits[0]
    assert d.begin_loop().result.members == (0, 1, 2, 3)
    assert calls[3].pending


def test_incomplete_groups_neither_start_a_cold_job_nor_its_join_timeout(story):
    a, b, c, _ = cold_again(story, 4)
    first, stranded = a.begin_loop(), c.begin_loop()
    story.wait(2 * JOIN_TIMEOUT)
    b.begin_loop()
    story.wait(JOIN_TIMEOUT - 1)
    assert first.pending
    story.wait(1)
    assert first.result.members == (0, 1)
    assert stranded.pending


def test_the_grace_of_a_whole_group_holds_the_release_and_that_of_another_does_not(story):
    a, b, c, d = story.running(4, **PAIRS)
    c.drop_out()
    c.begin_loop()
    c.disconnect()
    assert story.next_round(a, b).members == (0, 1)
    d.begin_loop()
    calls = [a.begin_loop(), b.begin_loop()]
    assert calls[0].pending
    story.wait(GRACE)
    assert calls[0].result.members == (0, 1)
    assert places(story) == [None, None, None, "begin_loop"]


def test_quorum_timeout_runs_across_releases_and_names_the_missing_mate(story):
    a, b, c, _ = story.running(4, **PAIRS)
    c.drop_out()
    waiting = c.begin_loop(quorum_timeout=10)
    for _ in range(2):
        assert waiting.pending
        story.next_round(a, b)
        story.wait(5)
    assert raised(waiting, BarrierTimeout, "groups of task 2 lack task 3").missing == (0, 1, 3)


def test_another_group_s_grace_does_not_put_off_that_timeout(story):
    a, b, c, _ = story.running(4, **PAIRS)
    c.drop_out()
    waiting, held = c.begin_loop(quorum_timeout=GRACE / 2), a.begin_loop()
    a.disconnect()
    b.begin_loop()
    story.wait(GRACE / 2)
    assert raised(waiting, BarrierTimeout, "task 0 to reconnect").missing == (3,)
    a.reconnect()
    assert held.result.members == (0, 1)


def test_mates_that_time_out_in_turn_do_not_blame_each_other(story):
    _, _, c, d = story.running(4, **PAIRS)
    c.drop_out()
    calls = []
    for task in (c, d):
        calls.append(task.begin_loop(quorum_timeout=10))
        story.wait(1)
    story.wait(10)
    assert [raised(call, BarrierTimeout).missing for call in calls] == [(0, 1)] * 2


def test_a_synced_task_s_timeout_blames_only_the_stragglers(story):
    a, _, c, _ = story.running(4, **PAIRS)
    c.drop_out()
    c.begin_loop()
    waiting = a.begin_loop(timeout=5)
    story.wait(5)
    assert raised(waiting, BarrierTimeout).missing == (1,)


def test_a_job_grows_by_groups(story):
    a, b = story.connected(2, max_tasks=6, **PAIRS)
    c, e, f = (story.connect(id_) for id_ in (2, 4, 5))
    waiting = c.begin_loop()
    assert story.next_round(a, b).members == (0, 1)
    assert story.next_round(e, f, a, b).members == (0, 1, 4, 5)
    assert story.next_round(story.connect(3), e, f, a, b).joined == waiting.result.joined == (2, 3)


# A cold job's step


@pytest.mark.parametrize(
    ("reports", "step", "sources"),
    [
        ((9, 3, 5, 6), 5, (2, 3)),
        ((9, None, 1, 1), 1, (2, 3)),
        ((4, 7, 8, 4), 4, (0, 1)),
    ],
)
def test_a_group_holds_the_lowest_step_of_its_tasks(story, reports, step, sources):
    tasks = story.connected(4, **PAIRS)
    calls = [task.begin_loop(step=report) for task, report in zip(tasks, reports, strict=True)]
    assert {(call.result.step, call.result.sources) for call in calls} == {(step, sources)}
    assert story.history.rounds()[1].sources == sources


def test_an_incomplete_group_is_no_source(story):
    a, b, c, _ = cold_again(story, 4)
    c.begin_loop(step=9)
    calls = [a.begin_loop(step=1), b.begin_loop(step=1)]
    story.wait(JOIN_TIMEOUT)
    assert (calls[0].result.step, calls[0].result.sources) == (1, (0, 1))


def test_an_incomplete_group_s_step_is_read_again_when_the_job_goes_cold(story):
    a, b, c, d = story.running(4, **PAIRS)
    c.drop_out()
    saved = [0]
    waiting = c.next(c.loop(start=lambda: saved[0]))
    story.next_round(a, b)
    saved[0] = 1
    a.drop_out()
    for task, step in ((a, 0), (b, 0), (d, 1)):
        task.begin_loop(step=step)
    assert (waiting.result.step, waiting.result.sources) == (1, (2, 3))


# Dropping out

WAYS_OUT = {
    "it was lost": lambda story, task: task.lose(),
    "it restarted": lambda story, task: story.restart(task),
    "it left": lambda story, task: task.leave(ValueError()),
    "it withdrew from the round": lambda story, task: task.drop_out(),
    "it cancelled its wait at a barrier": lambda story, task: task.cancel(task.barrier("other")),
    "an operator excluded it": lambda story, task: story.exclude(task),
}


@pytest.mark.parametrize("because", WAYS_OUT)
def test_when_one_drops_out_all_do_in_the_same_event(story, because):
    a, b, c, d, e, f = story.running(6, group_size=3)
    watch = a.do(a.round.wait_departure())
    calls = [task.barrier("sync", payload=b"x") for task in (a, b, c, d)]
    WAYS_OUT[because](story, f)
    assert watch.result == calls[0].result.departed == (3, 4, 5)
    assert (calls[0].result.members, list(calls[0].result.payloads)) == ((0, 1, 2), [0, 1, 2])
    for call in (calls[3], e.barrier("sync")):
        raised(call, Unsynced, f"task 5 of its group dropped out ({because})")


def test_a_barrier_over_some_tasks_loses_the_mate_of_one_outside_it(story):
    a, _, _, d = story.running(4, **PAIRS)
    waiting = a.barrier("counterparts", tasks=[0, 2])
    d.drop_out()
    assert (waiting.result.members, waiting.result.departed) == ((0,), (2,))


def test_a_mate_s_arrival_at_a_side_barrier_stands(story):
    a, b, c, d = story.running(4, **PAIRS)
    calls = [task.do(task.round.side_barrier("upload")) for task in (a, b, c)]
    d.drop_out()
    assert {call.result.members for call in calls} == {(0, 1, 2)}


def test_a_mate_at_begin_loop_goes_on_waiting_and_comes_back_as_a_joiner(story):
    a, b, c, d = story.running(4, **PAIRS)
    waiting = c.begin_loop(step=99)  # As a joiner's, its step no longer has to agree.
    d.drop_out()
    rnd = story.next_round(d, a, b, step=1)
    assert (rnd.joined, rnd.departed, rnd.sources) == ((2, 3), (2, 3), (0, 1))
    assert waiting.result.just_joined


def test_mates_that_disagree_on_the_step_in_a_running_job_are_a_mismatch(story):
    a, b = story.running(2, **PAIRS)
    a.begin_loop(step=1)
    raised(b.begin_loop(step=2), BarrierMismatch)


def test_a_mate_is_lost_before_it_hears_its_admission(story):
    a, b, c, d = story.running(4, **PAIRS)
    c.drop_out()
    unheard = d.begin_loop()
    d.go_silent(requests=False)
    d.offline = True
    assert story.next_round(c, a, b).joined == (2, 3)
    calls = [task.barrier("sync") for task in (a, b, c)]
    story.wait(10)
    raised(calls[2], Unsynced, "task 3 of its group dropped out (it was lost)")
    assert (calls[0].result.members, unheard.pending) == ((0, 1), True)
    d.reconnect()
    assert story.next_round(c, a, b).number == unheard.result.number == 3


@pytest.mark.parametrize("barrier", ["sync", "begin_loop"])
@pytest.mark.parametrize(
    ("late", "left"),
    [({5}, 4), ({4, 5}, 4), ({3, 5}, None), ({1, 3, 5}, None)],
    ids=["one", "one group", "one in each of two groups", "one in each group"],
)
def test_exclusion_counts_whole_groups(story, barrier, late, left):
    options = {"timeout": 5, "on_timeout": "exclude"}
    calls = [
        task.begin_loop(**options) if barrier == "begin_loop" else task.barrier(barrier, **options)
        for task in story.running(6, **PAIRS)
        if task.task_id not in late
    ]
    story.wait(5)
    if left is None:
        assert set(raised(calls[0], BarrierTimeout).missing) == late
    else:
        assert calls[0].result.members == tuple(range(left))
    assert story.status().synced == (left or 6)


def test_half_of_the_groups_may_exclude_the_rest(story):
    a, b, _, _ = story.running(4, **PAIRS)
    calls = [task.barrier("sync", timeout=5, on_timeout="exclude") for task in (a, b)]
    story.wait(5)
    assert calls[0].result.departed == (2, 3)


# rnd.end


def test_a_mate_s_end_fails_and_leaves_no_begin_loop_behind(story):
    a, b, c, d = looping(story, 4, PAIRS)
    calls = [end(task) for task in (a, b, c)]
    d.lose()
    raised(calls[2], Unsynced, "task 3 of its group")
    assert calls[0].result.departed == (2, 3)
    assert (go_on(a, b).members, places(story)) == ((0, 1), [None] * 4)


def test_a_group_goes_back_if_one_of_it_is_lost_before_it_hears_the_end(story):
    a, b = looping(story, 2, PAIRS, start=7)
    unheard = end(b)
    b.go_silent(requests=False)
    b.offline = True
    assert end(a).result.ok
    story.wait(10)
    assert go_on(a).step == 8
    with a.round:
        raise raised(end(a), Unsynced, "task 1 of its group")
    b.reconnect()
    with b.round:
        raise raised(unheard, Unsynced)
    rnd = go_on(a, b)
    assert (rnd.step, rnd.sources, rnd.rolled_back_from) == (7, (0, 1), 8)


def test_a_joining_group_is_admitted_by_an_end_and_an_incomplete_one_is_not(story):
    a, b = looping(story, 2, {"max_tasks": 6, **PAIRS})
    calls = [story.connect(id_).begin_loop() for id_ in (2, 3, 4)]
    end(a)
    end(b)
    assert go_on(a, b).members == calls[0].result.members == (0, 1, 2, 3)
    assert calls[2].pending


# Preemption


@pytest.mark.parametrize("one_trip", [False, True])
def test_a_notice_of_one_counts_for_all(story, one_trip):
    tasks = a, b, c, d = looping(story, 4, PAIRS)
    d.notify_preemption()
    assert go_on(*tasks).preempted == (2, 3)
    for task in tasks * one_trip:
        end(task)
    for task in (c, d):
        raised(task.next(task.rounds), Preempted, f"the group of task {task.task_id}")
    assert go_on(a, b).members == (0, 1)
    raised(c.leave(), Preempted)
    assert states(story)[2] == "left"


def test_a_notice_ends_the_wait_of_a_mate_that_is_not_admitted(story):
    _, _, c, d = story.running(4, **PAIRS)
    c.drop_out()
    waiting = c.begin_loop()
    d.notify_preemption()
    raised(waiting, Preempted)


def test_a_notice_does_not_reach_a_mate_s_next_incarnation(story):
    a, b, c, d = story.running(4, **PAIRS)
    d.notify_preemption()
    d = story.restart(d)
    c.notify_preemption()  # Its own signal, which came later.
    raised(c.begin_loop(), Preempted)
    rnd = story.next_round(story.restart(c), d, a, b)
    assert (rnd.joined, rnd.preempted) == ((2, 3), ())


def test_the_notice_of_a_deserted_task_spares_the_mate_that_has_restarted(story):
    a, b = story.running(2, **PAIRS)
    waiting = story.restart(a).begin_loop()
    b.notify_preemption()
    raised(b.begin_loop(), Preempted)
    story.restart(b).begin_loop()
    assert (waiting.result.members, waiting.result.preempted) == ((0, 1), ())


# The coordinator's restart


def test_groups_and_their_notices_outlive_the_coordinator(story):
    a, b, c, d, e, f = story.running(6, **PAIRS)
    f.drop_out()
    d.notify_preemption()
    stranded = e.begin_loop()
    story.restart_coordinator()
    rnd = story.next_round(a, b, c, d)
    assert (rnd.members, rnd.preempted, stranded.pending) == ((0, 1, 2, 3), (2, 3), True)
    a.drop_out()
    assert states(story)[:4] == ["unsynced", "unsynced", "synced", "synced"]
    raised(story.connect(5, group_size=1).connecting, InvalidRequest, "has group_size = 2")


def test_a_task_that_does_not_come_back_to_it_takes_its_group_out(story):
    a, b, c, d = story.running(4, **PAIRS)
    story.crash_coordinator()
    d.kill()
    story.start_coordinator()
    calls = [task.barrier("sync") for task in (a, b, c)]
    story.wait(story.timing.recovery_grace)
    assert calls[0].result.departed == (2, 3)
    raised(calls[2], Unsynced, "task 3 of its group")


# The job's end


def test_the_job_finishes_with_the_first_task_of_its_last_group_and_the_mate_is_done_too(story):
    a, b = looping(story, 2, {"max_tasks": 4, **PAIRS}, steps=1)
    stranded = story.connect(2).begin_loop()
    for task in (a, b):
        end(task)
    assert go_on(a) is None
    assert a.leave().result is None
    assert story.status().state == "finished"
    raised(stranded, JobFinished)
    assert absences(story) == {}  # Or a launcher would cut short what is left of its work.
    assert go_on(b) is None
    assert b.leave().result is None
    assert states(story)[:2] == ["done", "done"]


def test_a_group_that_joins_at_the_last_step_does_not_go_on_alone(story):
    a, b = looping(story, 2, {"max_tasks": 4, **PAIRS}, steps=1)
    joiners = [story.connect(id_) for id_ in (2, 3)]
    calls = [task.next(task.loop(steps=1)) for task in joiners]
    assert go_on(a, b) is None
    assert all(call.pending for call in calls)
    a.leave()
    for call in calls:
        raised(call, JobFinished)


# What launchers are told


def test_a_mate_is_excluded_until_its_program_calls_unless_it_waits_at_begin_loop(story):
    _, waiting, hung, polling, victim = story.running(5, group_size=5)
    waiting.begin_loop()
    victim.drop_out()
    polling.status(brief=True)
    assert absences(story).keys() == {0, 2, 3}
    polling.status()
    hung.begin_loop()
    assert absences(story) == {0: ("excluded", 0)}


ABSENCES = {
    "lost": lambda story, task: task.lose(),
    "failed": lambda story, task: task.leave(ValueError()),
    "excluded": lambda story, task: story.exclude(task),
}


@pytest.mark.parametrize("kind", ABSENCES)
def test_an_absent_task_is_deserted_once_a_mate_restarts(story, kind):
    a, _, c, d = story.running(4, **PAIRS)
    ABSENCES[kind](story, c)
    story.restart(a)
    story.wait(2)
    assert absences(story)[2] == (kind, 2)
    story.restart(d)
    assert absences(story)[2] == ("deserted", 2)
    story.restart_coordinator()
    assert absences(story)[2][0] == "deserted"
    story.restart(c)
    assert absences(story).keys() == {1}


def test_a_restart_deserts_the_mates_that_it_drops_out(story):
    a, b = story.running(2, **PAIRS)
    story.restart(a)
    assert absences(story) == {1: ("deserted", 0)}
    b.lose()
    b.reconnect()
    assert absences(story) == {1: ("deserted", 0)}


def test_only_a_restart_during_this_absence_deserts(story):
    a = story.connect(0, num_tasks=2, **PAIRS)
    a.lose()
    b = story.connect(1, **PAIRS)
    assert absences(story) == {0: ("lost", 0)}
    story.restart(b, **PAIRS)
    assert absences(story) == {0: ("deserted", 0)}
    a.reconnect()
    assert absences(story) == {}
    a.lose()
    assert absences(story) == {0: ("lost", 0)}


# The checkers


@pytest.mark.parametrize(
    ("mate", "complaints"),
    [("is done", 0), ("is a spare that never came", 0), ("was lost", 3)],
)
def test_progress_is_not_owed_to_a_task_whose_group_cannot_be_whole(story, mate, complaints):
    if mate == "is a spare that never came":
        a, b = story.running(2, max_tasks=4, **PAIRS)
        c = story.connect(2)
    else:
        a, b, c, d = story.running(4, **PAIRS)
        d.leave() if mate == "is done" else d.lose()
    waiting = c.begin_loop()
    story.wait(1)
    calm = story.clock.now
    for _ in range(2):
        story.wait(1)
        story.next_round(a, b)
    history = replace(story.history, num_tasks=story.status().num_tasks, calm_since=calm)
    assert (waiting.pending, len(list(progress(history)))) == (True, complaints)


@pytest.mark.parametrize(("size", "guarantees"), [(1, 7), (2, 8)])
def test_a_verdict_counts_whole_groups_only_where_there_are_groups(story, size, guarantees):
    for task in story.running(2, group_size=size):
        task.leave()
    faults = [Fault("cut", (0,), 0, 0, fired=True)]
    history = replace(story.history, job_state="finished", calm_since=0, faults=faults)
    assert Verdict.of(history).headline == f"PASSED: all {guarantees} guarantees held"
