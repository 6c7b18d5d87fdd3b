"""When begin_loop releases, and its two timeouts."""

from coordsvc_client import BarrierTimeout, Unsynced
from tests.scenarios.story import GRACE, JOIN_TIMEOUT, raised


def test_the_first_round_needs_every_task_however_long_that_takes(story):
    a, b, c = story.connected(3)
    first = a.begin_loop(timeout=1)
    b.begin_loop()
    story.wait(10 * JOIN_TIMEOUT)
    assert first.pending
    c.begin_loop()
    rnd = first.result
    assert (rnd.number, rnd.step, rnd.world_size, rnd.joined) == (1, 0, 3, (0, 1, 2))


def test_a_task_beyond_num_tasks_joins_but_makes_no_start_quorum(story):
    a, b = story.connected(2, max_tasks=4)
    first, extra = a.begin_loop(), story.connect(3, metadata=b"gpu").begin_loop()
    assert first.pending
    b.begin_loop()
    assert (extra.result.members, extra.result.rank) == ((0, 1, 3), 2)
    assert first.result.metadata == {0: b"", 1: b"", 3: b"gpu"}


def test_metadata_follows_the_incarnation(story):
    a, b = story.running(2)
    b = story.restart(b, metadata=b"new port")
    assert story.next_round(b, a).metadata == a.round.metadata == {0: b"", 1: b"new port"}
    b = story.restart(b)
    assert story.next_round(b, a).metadata == a.round.metadata == {0: b"", 1: b""}


def test_the_only_survivor_below_min_tasks_gets_no_mismatch_and_no_timeout(story):
    a, b = story.running(2, min_tasks=2)
    b.lose()
    waiting = a.begin_loop(timeout=1)
    story.wait(100)
    assert story.status().waits[0].endswith("waits for 1 more to make min_tasks = 2")
    story.restart(b).begin_loop()
    assert waiting.result.sources == (0,)


def test_all_have_arrived_and_one_is_in_its_grace(story):
    a, b = story.running(2)
    first = a.begin_loop(timeout=GRACE / 4, quorum_timeout=GRACE / 4)
    a.disconnect()
    second = b.begin_loop(quorum_timeout=GRACE / 4)
    story.wait(GRACE / 2)
    assert second.pending
    a.reconnect()
    assert first.result.members == second.result.members == (0, 1)


def test_after_losing_everyone_it_starts_at_once_with_all_or_later_with_min_tasks(story):
    a, b, c = [story.restart(each) for each in story.running(3, min_tasks=2)]
    assert story.next_round(a, b, c).number == 2
    a, b, _ = [story.restart(each) for each in (a, b, c)]
    first = a.begin_loop()
    story.wait(JOIN_TIMEOUT - 1)
    b.begin_loop()
    assert first.pending
    story.wait(1)
    assert first.result.members == (0, 1)


def test_a_joiner_does_not_start_alone_when_the_last_synced_task_blinks_out(story):
    a, b = story.running(2, step=5)
    joining = story.restart(b).begin_loop(step=0)
    story.wait(3 * JOIN_TIMEOUT)
    a.lose()
    story.wait(JOIN_TIMEOUT / 2)
    assert joining.pending
    a.reconnect()
    a.begin_loop(step=5)
    assert (joining.result.step, joining.result.sources) == (5, (0,))


def test_timeout_fails_only_the_synced_calls_then_waiting(story):
    a, b, c = story.running(3)
    c = story.restart(c)
    joining = c.begin_loop(timeout=1)
    story.wait(100)
    waiting = a.begin_loop(timeout=10)
    story.wait(9)
    assert waiting.pending
    story.wait(1)
    assert raised(waiting, BarrierTimeout).missing == (1,)
    assert story.next_round(b, a).joined == joining.result.joined == (2,)


def test_exclude_counts_only_the_synced(story):
    a, b, c, d = story.running(4)
    story.restart(d).begin_loop()
    minority = a.begin_loop(timeout=5, on_timeout="exclude")
    story.wait(5)
    raised(minority, BarrierTimeout)
    majority = a.begin_loop(timeout=5, on_timeout="exclude")
    b.begin_loop()
    story.wait(5)
    assert majority.result.members == (0, 1, 3)
    raised(c.barrier("sync"), Unsynced)


def test_quorum_timeout_fails_its_own_call_alone(story):
    a, b, c = story.connected(3)
    hasty, patient = a.begin_loop(quorum_timeout=5), b.begin_loop()
    story.wait(5)
    assert raised(hasty, BarrierTimeout, "quorum_timeout").missing == (2,)
    raised(a.barrier("sync"), Unsynced)
    story.next_round(a, c)
    assert patient.result.members == (0, 1, 2)


def test_quorum_timeout_does_not_run_while_synced_tasks_wait_for_each_other(story):
    a, b = story.running(2, min_tasks=2)
    waiting = a.begin_loop(quorum_timeout=5)
    story.wait(100)
    b.drop_out()
    story.wait(4)
    assert waiting.pending
    story.wait(1)
    raised(waiting, BarrierTimeout, "min_tasks")


def test_quorum_timeout_bounds_a_joiner_across_its_reconnects(story):
    _, b = story.running(2)
    b = story.restart(b)
    joining = b.begin_loop(quorum_timeout=10)
    story.wait(5)
    b.lose()
    b.reconnect()
    story.wait(5 - GRACE)
    raised(joining, BarrierTimeout, "task 0 to finish round 1")


def test_quorum_timeout_starts_at_the_loss_of_a_task_that_waited_synced(story):
    a, _ = story.running(2)
    waiting = a.begin_loop(quorum_timeout=60)
    story.wait(100)
    a.lose()
    story.wait(10)
    a.reconnect()
    story.wait(49)
    assert waiting.pending
    story.wait(1)
    raised(waiting, BarrierTimeout, "quorum_timeout")


def test_quorum_timeout_leaves_out_the_synced_wait_when_the_step_is_asked_again(story):
    a, b = story.running(2, min_tasks=2)
    waiting = a.next(a.loop(start=lambda: 1, quorum_timeout=60))
    story.wait(100)
    story.exclude(a)
    story.wait(10)
    b.drop_out()
    story.wait(49)
    assert waiting.pending
    story.wait(1)
    raised(waiting, BarrierTimeout, "quorum_timeout")


def test_a_loss_does_not_restart_a_quorum_timeout_that_is_running(story):
    a, b = story.running(2, min_tasks=2)
    waiting = a.begin_loop(quorum_timeout=60)
    story.wait(100)
    b.drop_out()
    story.wait(30)
    a.lose()
    a.reconnect()
    story.wait(29 - GRACE)
    assert waiting.pending
    story.wait(1)
    raised(waiting, BarrierTimeout, "quorum_timeout")
