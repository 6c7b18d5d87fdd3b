"""Barriers for background work."""

from asyncio import CancelledError

import pytest

from coordsvc_client import BarrierTimeout, InvalidRequest, Unsynced
from coordsvc_client._host.blocking import run_blocking
from tests.scenarios.story import raised


def side(actor, rnd, name="upload", **options):
    return actor.do(rnd.side_barrier(name, **options))


def test_many_stay_open_while_the_loop_goes_on(story):
    a, b = story.running(2)
    opened = []
    for _ in range(3):
        opened.append((side(a, a.round, payload=b"%d" % a.round.number), b.round))
        a.barrier("sync")
        assert b.barrier("sync").result.ok
        story.next_round(a, b)
    for waiting, rnd in reversed(opened):
        assert waiting.pending
        assert side(b, rnd).result.payloads == waiting.result.payloads == {0: b"%d" % rnd.number}


def test_it_waits_only_for_those_synced_ever_since(story):
    a, b, c = story.running(3, max_tasks=4)
    rounds = {each: each.round for each in (a, b, c)}
    c.drop_out()
    story.next_round(c, story.connect(3), a, b)
    raised(side(c, rounds[c]), Unsynced, "has not stayed synced since round 1")
    waiting = side(a, rounds[a])
    assert waiting.pending
    b.lose()
    assert (waiting.result.members, waiting.result.departed) == ((0,), (1, 2))


def test_an_arrival_stands_after_a_death_a_cancellation_or_a_timeout(story):
    a, b, c, d = story.running(4)
    side(a, a.round, payload=b"a")
    story.restart(a)
    b.cancel(side(b, b.round, ok=False))
    hasty = side(c, c.round, timeout=1)
    story.wait(1)
    assert raised(hasty, BarrierTimeout).missing == (3,)
    assert story.status().synced == 3
    again = side(c, c.round)
    release = side(d, d.round).result
    assert (release.members, release.objected, release.payloads) == ((0, 1, 2, 3), (1,), {0: b"a"})
    assert again.result == release


def test_an_arrival_cancelled_during_an_outage_still_counts(story):
    a, b = story.running(2)
    a.disconnect()
    a.cancel(side(a, a.round))
    a.reconnect()
    assert side(b, b.round).result.members == (0, 1)


def test_an_arrival_outlasts_the_coordinator_and_its_caller_hears_late(story):
    a, b = story.running(2)
    waiting = side(a, a.round, payload=b"a")
    a.disconnect()
    story.restart_coordinator()
    other = side(b, b.round)
    story.wait(story.timing.recovery_grace)
    assert other.result.payloads == {0: b"a"}
    a.reconnect()
    assert waiting.result == other.result


def test_one_task_cannot_wait_twice_at_one(story):
    a, _ = story.running(2)
    first = side(a, a.round)
    raised(side(a, a.round), InvalidRequest, "already waits")
    assert first.pending


def test_a_retry_gets_the_release_that_came_meanwhile_once(story):
    a, b, c = story.running(3)
    raised(side(a, a.round, payload=b"a", timeout=0), BarrierTimeout)
    b.cancel(side(b, b.round))
    release = side(c, c.round).result
    next_use = side(c, c.round)
    for task in (a, b):
        story.restart_coordinator()
        assert side(task, task.round).result == release
    story.restart_coordinator()
    assert side(a, a.round).pending
    assert side(b, b.round).result == next_use.result != release


def cancel_before_the_release_arrives(story, a, release):
    waiting = side(a, a.round)
    a.stream.loses_replies = True
    release()
    a.cancel(waiting)
    retry = side(a, a.round)
    a.cut()
    story.wait()
    return retry


def cancel_before_waking_to_the_release(story, a, release):
    waiting = side(a, a.round)
    wake = waiting.step
    waiting.step = lambda: wake(CancelledError())
    release()
    return side(a, a.round)


def cancel_the_last_arrival_in_an_outage(story, a, release):
    a.disconnect()
    for _ in range(2):
        a.cancel(side(a, a.round))
    release()
    retry = side(a, a.round)
    a.reconnect()
    return retry


@pytest.mark.parametrize(
    "race",
    [
        cancel_before_the_release_arrives,
        cancel_before_waking_to_the_release,
        cancel_the_last_arrival_in_an_outage,
    ],
)
def test_a_retry_gets_the_release_that_crossed_its_cancellation_once(story, race):
    a, b = story.running(2)
    retry = race(story, a, lambda: side(b, b.round, payload=b"b"))
    assert retry.result.payloads == {1: b"b"}
    assert side(a, a.round).pending


def test_a_release_is_not_kept_for_a_task_that_has_dropped_out(story):
    a, b, c = story.running(3)
    for task in (a, b):
        side(task, task.round, timeout=0)
    a.drop_out()
    side(c, c.round, payload=b"kept")
    assert "kept" in repr(run_blocking(story.store.load()))
    b.drop_out()
    story.next_round(c)
    assert "kept" not in repr(run_blocking(story.store.load()))
