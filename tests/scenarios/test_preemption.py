"""Preemption notices."""

import pytest

from coordsvc_client import Preempted
from tests.scenarios.story import raised


def test_the_next_round_lists_the_task_and_the_one_after_goes_on_without_it(story):
    a, b = story.running(2)
    assert b.client.preemption_notice is None
    waiting = b.begin_loop()
    b.notify_preemption()
    assert b.client.preemption_notice is not None
    assert a.begin_loop().result.preempted == waiting.result.preempted == (1,)
    following = a.begin_loop()
    raised(b.begin_loop(), Preempted)
    assert (following.result.members, following.result.preempted) == ((0,), ())


def test_an_unsynced_task_is_preempted_at_once(story):
    _, b, c = story.running(3)
    b.drop_out()
    b.notify_preemption()
    raised(b.begin_loop(), Preempted)
    c.drop_out()
    waiting = c.begin_loop()
    c.notify_preemption()
    raised(waiting, Preempted)


def test_a_notice_given_in_an_outage_comes_before_the_next_call(story):
    (a,) = story.running(1)
    a.disconnect()
    a.notify_preemption()
    waiting = a.begin_loop()
    a.reconnect()
    assert waiting.result.preempted == (0,)


@pytest.mark.parametrize("error", [None, SystemExit(0)])
def test_all_tasks_leave_cleanly_after_one_s_notice_and_the_job_is_not_finished(story, error):
    a, b = story.running(2)
    b.notify_preemption()
    story.next_round(a, b)
    for each in (a, b):
        raised(each.leave(error), Preempted)
    status = story.status()
    assert (status.state, status.tasks[0].state, status.tasks[0].last_error) == (
        "cold",
        "left",
        None,
    )
    assert story.next_round(story.restart(a), story.restart(b), step=2).preempted == ()


def test_a_task_whose_loop_has_run_to_its_end_is_done_despite_a_notice(story):
    (a,) = story.connected(1)
    loop = a.loop(steps=1)
    a.next(loop)
    a.notify_preemption()
    assert a.next(loop).result is None
    assert a.leave().result is None
    assert story.status().state == "finished"
