"""Which step a round runs, and whose state counts."""

from coordsvc_client import BarrierMismatch
from tests.scenarios.story import raised


def test_the_step_is_what_the_synced_report_or_else_the_next(story):
    a, b = story.running(2, step=10)
    assert story.next_round(a, b).step == 11
    a.begin_loop(step=11)
    assert b.begin_loop().result.step == 11


def test_synced_tasks_must_agree_and_joiners_need_not(story):
    a, b, c = story.running(3)
    joining = story.restart(c).begin_loop(step=99)
    first = a.begin_loop(step=1)
    raised(b.begin_loop(step=0), BarrierMismatch, "task 1 at step 0, task 0 at step 1")
    assert raised(first, BarrierMismatch).waiting == {0: "begin_loop", 1: "begin_loop"}
    story.next_round(a, b, step=1)
    assert (joining.result.step, joining.result.sources) == (1, (0, 1))


def test_in_a_cold_job_the_highest_step_wins_and_then_the_lowest_id(story):
    a, b, c, d = story.connected(4)
    first = a.begin_loop()
    b.begin_loop(step=3)
    d.begin_loop(step=5)
    c.begin_loop(step=5)
    assert (first.result.step, first.result.sources) == (5, (2,))


def test_a_rollback_is_announced_to_all_and_later_to_joiners(story, caplog):
    a, b = [story.restart(each) for each in story.running(2, step=50)]
    assert story.next_round(a, b, step=40).rolled_back_from == 50
    assert "has reached step 50 before, but round 2 runs step 40" in caplog.text
    assert story.next_round(a, b).rolled_back_from is None
    assert story.next_round(story.restart(b), a).rolled_back_from == 50


def test_synced_tasks_that_agree_to_go_back_are_told_so_too(story):
    a, b = story.running(2, step=50)
    assert story.next_round(a, b, step=20).rolled_back_from == 50
