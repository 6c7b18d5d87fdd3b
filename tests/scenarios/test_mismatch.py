"""Tasks that wait for each other at different barriers."""

from coordsvc_client import BarrierMismatch, InvalidRequest
from tests.scenarios.story import GRACE, raised


def test_they_all_fail_at_once_and_learn_who_waits_where(story):
    a, b, c = story.running(3)
    calls = [a.barrier("eval"), b.barrier("save")]
    assert all(call.pending for call in calls)
    for call in [*calls, c.begin_loop()]:
        error = raised(call, BarrierMismatch, "task 0 at 'eval', task 1 at 'save'")
        assert error.waiting == {0: "eval", 1: "save", 2: "begin_loop"}
    assert story.next_round(a, b, c).joined == ()


def test_a_chain_of_subsets_is_no_mismatch(story):
    a, b, c = story.running(3)
    outer = a.barrier("all")
    b.barrier("pair", tasks=[1, 2])
    assert c.barrier("pair", tasks=[1, 2]).result.ok
    assert outer.pending


def test_a_loss_can_reveal_one(story):
    a, b, c = story.running(3)
    first = a.barrier("eval")
    b.barrier("save")
    c.lose()
    raised(first, BarrierMismatch)


def test_a_dead_waiter_elsewhere_is_no_mismatch(story):
    a, b = story.running(2)
    b.begin_loop()
    b.kill()
    waiting = a.barrier("sync")
    story.wait(GRACE)
    assert waiting.result.members == (0,)


def test_a_joiner_at_begin_loop_is_no_mismatch(story):
    a, b, c = story.running(3)
    story.restart(c).begin_loop()
    first = a.barrier("sync")
    assert first.pending
    assert b.barrier("sync").result == first.result


def test_a_task_waits_at_one_barrier_at_a_time(story):
    a, b = story.running(2)
    first = a.barrier("sync")
    raised(a.barrier("other"), InvalidRequest, "already waits")
    raised(a.begin_loop(), InvalidRequest, "already waits")
    assert b.barrier("sync").result == first.result
