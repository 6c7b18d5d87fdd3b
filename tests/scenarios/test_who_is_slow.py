"""What the status says of the tasks that keep others waiting."""

import pytest


def holding_up(story):
    return [task.holding_up for task in story.status().tasks.values()]


def test_a_task_is_blamed_for_the_longest_wait_unless_it_waits_itself(story):
    a, b, c, d = story.running(4)
    assert holding_up(story) == [None] * 4
    a.barrier("pair", tasks=[0, 1, 2])
    story.wait(1)
    b.barrier("all")
    assert holding_up(story) == [None, None, "pair", "all"]
    c.drop_out()
    assert holding_up(story) == [None, None, None, "all"]
    d.do(d.round.side_barrier("upload"))
    assert holding_up(story) == [None, None, None, "all"]


def test_lateness_adds_up_over_a_round_and_fades_over_many(story):
    a, b = story.running(2)
    assert story.status().tasks[1].lateness_seconds is None
    a.barrier("end_loop")
    story.wait(2)
    b.barrier("end_loop")
    a.begin_loop()
    story.wait(3)
    b.begin_loop()
    assert [task.lateness_seconds for task in story.status().tasks.values()] == [0, 5]
    story.next_round(a, b)
    assert story.status().tasks[1].lateness_seconds == pytest.approx(4.5)


def test_a_joiner_s_wait_makes_nobody_late(story):
    a, b = story.running(2)
    b.drop_out()
    b.begin_loop()
    story.wait(9)
    a.begin_loop()
    assert story.status().tasks[0].lateness_seconds == 0
