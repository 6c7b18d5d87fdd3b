"""What launchers are told: who is absent, which ids are free, and whether an exit counts."""

import pytest

from coordsvc_proto import admin
from coordsvc_proto.checks import Invalid
from coordsvc_proto.taskset import NO_TASKS, TaskSet


def check_in(story, tasks=NO_TASKS, hold=10.0, more=0):
    return story.command(admin.CheckInRequest("job", tasks, hold, more))


def absences(story):
    found = check_in(story, TaskSet.below(9), hold=0).absences
    return {task_id: (each.kind, round(each.seconds)) for task_id, each in found.items()}


def test_the_failed_the_lost_and_the_excluded_are_absent_and_no_others(story):
    _, failed, lost, excluded, withdrawn, done = story.running(6)
    lost.lose()
    story.wait(5)
    failed.leave(ValueError())
    withdrawn.drop_out()
    done.leave()
    story.wait(2)
    story.exclude(excluded)
    story.wait(1)
    assert absences(story) == {1: ("failed", 3), 2: ("lost", 8), 3: ("excluded", 1)}
    assert check_in(story, TaskSet.of([2])).absences.keys() == {2}
    story.restart(failed)
    lost.reconnect()
    assert absences(story) == {2: ("excluded", 0), 3: ("excluded", 1)}


@pytest.mark.parametrize("restarts", [False, True])
def test_an_excluded_task_is_absent_until_its_program_calls(story, restarts):
    a, b = story.running(2)
    a.barrier("end_loop", timeout=5, on_timeout="exclude")
    story.wait(5)
    b.drop_out()
    b.status(brief=True)
    if restarts:
        story.restart_coordinator()
        story.wait(5)
    assert absences(story)[1][0] == "excluded"
    b.kv.list("")
    if restarts:
        story.restart_coordinator()
    assert absences(story) == {}


def test_a_task_that_was_excluded_at_begin_loop_is_not_absent_once_it_is_admitted(story):
    a, b = story.running(2)
    b.begin_loop()
    story.exclude(b)
    assert story.next_round(a).joined == (1,)
    assert absences(story) == {}


def test_a_task_that_joins_in_the_background_is_shown_and_is_not_absent(story):
    def shown():
        task = story.command(admin.GetJobRequest("job")).tasks[1]
        return task.joining, task.steps_behind, task.metrics

    a, b = story.running(2)
    b.drop_out()
    b.client.report({"coordsvc.joining/copying": 0})
    story.next_round(a)
    b.lose()
    assert shown() == (None, None, {})
    b.reconnect()
    story.next_round(a)
    assert (shown(), absences(story)) == (("copying", 2, {}), {})
    story.next_round(b, a)
    story.exclude(b)
    assert (shown(), absences(story)) == ((None, None, {}), {1: ("excluded", 0)})


def test_free_ids_are_the_lowest_that_nobody_holds(story):
    assert check_in(story, TaskSet.of([3])).job is None
    _, lost, done = story.running(3, max_tasks=6)
    lost.lose()
    done.leave()
    assert check_in(story, more=4).granted == NO_TASKS
    assert list(check_in(story, more=2, hold=30).granted) == [1, 4]
    assert list(check_in(story, more=1, hold=30).granted) == [5]
    assert check_in(story, more=1).granted == NO_TASKS
    story.wait(10)
    assert list(check_in(story, more=1).granted) == [3]


def test_only_a_step_beyond_the_job_s_furthest_is_an_advance(story):
    def advances(actor, steps):
        for step in steps:
            story.next_round(actor, step=step)
        actor.lose()
        return story.core._jobs["job"].roster.clients[0].advanced

    (a,) = story.connected(1)
    assert not advances(a, [5])
    assert advances(a := story.restart(a), [5, 6, 7])
    assert not advances(a := story.restart(a), [5, 6, 7])
    assert advances(a := story.restart(a), [5, 6, 7, 8])
    assert advances(story.restart(a), [None, None])  # With no steps named, none is a repeat.


@pytest.mark.parametrize("bounds", [(3,), (3, 1), (0, 1 << 31)])
def test_a_malformed_set_of_ids_never_reaches_the_rules(bounds):
    with pytest.raises(Invalid, match="tasks"):
        admin.CheckInRequest("job", TaskSet(bounds), 0, 0)
