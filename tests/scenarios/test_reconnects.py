"""Outages of a client, and of the coordinator."""

from coordsvc.store import MemoryStore
from coordsvc_client import CoordinatorUnavailable, JobFailed, Unsynced
from tests.scenarios.story import GRACE, raised


def test_lost_replies_arrive_once_and_unchanged(story):
    a, b = story.running(2)
    b.stream.loses_replies = True
    calls = [b.barrier("sync", payload=b"b"), b.kv.increment("count"), b.kv.set("once", b"")]
    reading = b.kv.get("brief")
    release = a.barrier("sync").result
    a.kv.set("brief", b"seen")
    a.kv.delete("brief")
    next_use = a.barrier("sync")
    b.disconnect()
    story.wait(GRACE / 2)
    b.reconnect()
    assert [call.result for call in calls] == [release, 1, None]
    assert (reading.result, a.kv.try_get("count").result) == (b"seen", b"1")
    assert next_use.pending


def test_a_lost_request_is_sent_again(story):
    a, b = story.running(2)
    b.stream.loses_requests = True
    waiting = b.barrier("sync")
    other = a.barrier("sync")
    assert other.pending
    b.cut()
    story.wait()
    assert waiting.result == other.result


def test_after_the_grace_a_pending_barrier_raises_even_if_it_had_released(story):
    a, b = story.running(2)
    b.stream.loses_replies = True
    waiting = b.barrier("sync")
    assert a.barrier("sync").result.members == (0, 1)
    b.lose()
    story.restart_coordinator()
    b.reconnect()
    raised(waiting, Unsynced, "it was lost")


def test_after_the_grace_a_pending_begin_loop_goes_on_waiting(story):
    a, b = story.running(2)
    b.stream.loses_replies = True
    waiting = b.begin_loop()
    assert a.begin_loop().result.members == (0, 1)
    b.lose()
    b.reconnect()
    assert waiting.pending
    a.begin_loop()
    assert (waiting.result.number, waiting.result.just_joined) == (3, True)


def test_after_the_grace_a_pending_set_up_barrier_goes_on_waiting(story):
    a, b = story.connected(2)
    waiting = b.barrier("ready")
    b.lose()
    other = a.barrier("ready")
    assert other.pending
    b.reconnect()
    assert waiting.result == other.result


def test_connect_timeout_bounds_each_outage_and_not_their_sum(story):
    a = story.connect(0, num_tasks=1, connect_timeout=10)
    waiting = a.kv.get("never", timeout=None)
    for _ in range(3):
        a.disconnect()
        story.wait(9)
        a.reconnect()
    assert waiting.pending
    a.disconnect()
    story.wait(10.1)
    raised(waiting, CoordinatorUnavailable)


def test_a_release_that_reached_only_some_survives_the_coordinator(story):
    a, b = story.running(2)
    a.kv.set("key", b"value")
    b.stream.loses_replies = True
    waiting = b.barrier("sync", payload=b"b")
    release = a.barrier("sync").result
    story.restart_coordinator()
    assert waiting.result == release
    assert b.kv.get("key").result == b"value"
    assert story.next_round(a, b).joined == ()


def test_only_a_release_is_written_and_never_an_arrival(story):
    *early, last = story.running(8)
    before = story.writes
    for _ in range(3):
        for each in early:
            each.barrier("sync")
        assert story.writes == before
        last.barrier("sync")
        before += 1
        assert story.writes == before


def test_a_coordinator_that_has_forgotten_the_job_does_not_start_it_anew(story):
    (a,) = story.running(1)
    story.store = MemoryStore()
    story.restart_coordinator()
    raised(a.barrier("sync"), JobFailed, "the coordinator restarted without it")
