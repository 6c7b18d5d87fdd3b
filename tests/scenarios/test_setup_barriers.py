"""Barriers before the first begin_loop."""

from coordsvc_client import BarrierTimeout, Unsynced
from tests.scenarios.story import GRACE, JOIN_TIMEOUT, raised


def pass_together(*actors, name="ready", **options):
    calls = [each.barrier(name, **options) for each in actors]
    assert not calls[0].result.replayed
    return calls[0].result


def test_it_waits_for_its_whole_set_dead_or_alive(story):
    a, b = story.connected(2)
    waiting = a.barrier("ready")
    b.kill()
    story.wait(10 * JOIN_TIMEOUT)
    assert waiting.pending
    assert story.restart(b).barrier("ready").result == waiting.result
    assert waiting.result.ok


def test_a_restarted_task_is_replayed_each_occurrence_in_order(story):
    a, b = story.connected(2)
    for payload in (b"first", b"second"):
        pass_together(a, b, payload=payload)
    story.next_round(a, b)
    b = story.restart(b)
    for payload in (b"first", b"second"):
        release = b.barrier("ready", payload=b"ignored").result
        assert (release.replayed, release.payloads) == (True, {0: payload, 1: payload})
    raised(b.barrier("ready"), Unsynced, "no record of the set-up barrier 'ready'")


def test_in_a_cold_job_a_passer_vouches_even_by_replay_or_when_done(story):
    a, b = story.connected(2)
    pass_together(a, b)
    b = story.restart(b)
    assert b.barrier("ready").result.replayed
    b.leave()
    assert story.restart(a).barrier("ready").result.replayed


def test_when_every_passer_is_gone_the_set_up_is_done_again(story):
    a, b = story.connected(2)
    pass_together(a, b, payload=b"old")
    a, b = story.restart(a), story.restart(b)
    pass_together(a, b, payload=b"new")
    assert story.restart(a).barrier("ready").result.payloads == {0: b"new", 1: b"new"}


def test_a_lost_passer_that_comes_back_frees_the_waiter(story):
    a, b = story.connected(2)
    pass_together(a, b)
    a.lose()
    waiting = story.restart(b).barrier("ready")
    assert waiting.pending
    a.reconnect()
    assert waiting.result.replayed


def test_both_tasks_of_a_subset_restart_while_a_third_keeps_running(story):
    a, b, c = story.connected(3)
    pass_together(a, b, tasks=[0, 1])
    story.next_round(a, b, c)
    for each in (story.restart(a), story.restart(b)):
        assert each.barrier("ready", tasks=[0, 1]).result.replayed


def test_after_a_round_the_join_timeout_lets_fewer_through(story):
    a, b, c = story.running(3, min_tasks=2)
    c.kill()
    a, b = story.restart(a), story.restart(b)
    story.wait(GRACE)
    explicit = a.barrier("cache", tasks=[0, 2])
    default = b.barrier("ready")
    story.wait(JOIN_TIMEOUT)
    assert explicit.result.members == (0,)
    assert default.pending
    assert a.barrier("ready").result.members == (0, 1)


def test_those_still_in_set_up_when_the_job_starts_are_answered(story):
    a, b, c = story.connected(3)
    pass_together(b, c, tasks=[1, 2])
    story.next_round(a, b, c)
    a, b, c = [story.restart(each) for each in (a, b, c)]
    a.begin_loop()
    story.wait(1)
    recorded, unknown = b.barrier("ready", tasks=[1, 2]), c.barrier("new")
    story.wait(JOIN_TIMEOUT - 1)
    assert recorded.result.replayed
    raised(unknown, Unsynced)


def test_each_call_has_its_own_timeout_and_a_failed_one_is_no_occurrence(story):
    a, b, c = story.connected(3)
    hasty, patient = a.barrier("ready", timeout=1), b.barrier("ready", timeout=100)
    story.wait(1)
    assert raised(hasty, BarrierTimeout).missing == (2,)
    a.cancel(a.barrier("ready"))
    c.barrier("ready")
    assert patient.pending
    assert a.barrier("ready").result == patient.result
