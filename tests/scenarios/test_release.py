"""When a barrier inside a round releases, and what it carries."""

from coordsvc_client import InvalidRequest
from tests.scenarios.story import GRACE, raised


def test_it_releases_when_every_synced_task_waits(story):
    a, b, c = story.running(3)
    first, second = a.barrier("sync", payload=b"a"), b.barrier("sync", ok=False, payload=b"")
    assert first.pending
    assert second.pending
    release = c.barrier("sync").result
    assert first.result == second.result == release
    assert (release.members, release.leader, release.departed) == ((0, 1, 2), 0, ())
    assert release.payloads == {0: b"a", 1: b""}
    assert (release.objected, release.ok, release.replayed) == ((1,), False, False)


def test_a_name_can_be_used_again_and_again(story):
    a, b = story.running(2)
    for use in range(50):
        first = a.barrier("sync", payload=b"%d" % use)
        assert first.pending
        assert b.barrier("sync").result.payloads == {0: b"%d" % use}


def test_one_name_with_two_sets_is_two_barriers(story):
    a, b, c, d = story.running(4)
    low, high = a.barrier("pair", tasks=[0, 1]), c.barrier("pair", tasks={3, 2})
    assert d.barrier("pair", tasks=range(2, 4)).result.members == high.result.members == (2, 3)
    assert low.pending
    assert b.barrier("pair", tasks=(1, 0, 1)).result.ok


def test_naming_every_task_is_the_default_set(story):
    a, b = story.running(2)
    a.barrier("sync", tasks=[0, 1])
    assert b.barrier("sync").result.members == (0, 1)


def test_a_set_that_the_caller_cannot_be_in_is_refused(story):
    a, _ = story.running(2)
    raised(a.barrier("sync", tasks=[1]), InvalidRequest, "not in this barrier's set")
    raised(a.barrier("sync", tasks=[0, 2]), InvalidRequest, "max_tasks is 2")
    assert story.status().synced == 2


def test_a_waiter_in_its_grace_holds_the_release_and_the_timeout(story):
    a, b = story.running(2)
    first = a.barrier("sync", timeout=GRACE / 4)
    a.disconnect()
    second = b.barrier("sync")
    story.wait(GRACE / 2)
    assert second.pending
    assert story.status().waits == ("'sync' has tasks 0-1 and waits for task 0 to reconnect",)
    a.reconnect()
    assert first.result.members == second.result.members == (0, 1)


def test_a_dead_waiter_is_not_in_the_release(story):
    a, b = story.running(2)
    a.barrier("sync", ok=False, payload=b"stale")
    a.kill()
    second = b.barrier("sync", timeout=GRACE / 4)
    story.wait(GRACE)
    release = second.result
    assert (release.members, release.departed) == ((1,), (0,))
    assert (release.objected, release.payloads, release.ok) == ((), {}, False)
