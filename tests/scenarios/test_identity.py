"""Incarnations."""

from coordsvc.core import Link, Received
from coordsvc_client import Superseded
from tests.scenarios.story import Actor, raised


def test_a_new_incarnation_replaces_the_old_at_once_and_for_good(story):
    a, old = story.running(2)
    waiting = old.barrier("sync")
    new = story.connect(1)
    assert (old.client.incarnation, new.client.incarnation) == (1, 2)
    raised(waiting, Superseded, "incarnation 2")
    new.leave(ValueError())
    raised(old.kv.set("key", b"zombie"), Superseded)
    raised(old.abort("zombie"), Superseded)
    assert a.kv.try_get("key").result is None


def test_a_zombie_that_reconnects_changes_nothing(story):
    a, old = story.running(2)
    old.disconnect()
    write = old.kv.set("key", b"zombie")
    story.connect(1)
    old.reconnect()
    raised(write, Superseded)
    assert a.kv.try_get("key").result is None
    assert story.status().tasks[1].incarnation == 2


def connect_and_lose_the_reply(story):
    actor = Actor(story, 0, num_tasks=1)
    connecting = actor.spawn(actor.__aenter__())
    story.clock.run_until(story.clock.now, stop=lambda: actor.stream is not None)
    actor.stream.loses_replies = True
    story.wait()
    actor.disconnect()
    assert connecting.pending
    assert story.status().tasks[0].incarnation == 1
    return actor, connecting


def test_a_connect_retried_after_a_lost_reply_keeps_its_incarnation(story):
    actor, connecting = connect_and_lose_the_reply(story)
    actor.reconnect()
    assert connecting.result.incarnation == 1


def test_such_a_retry_does_not_displace_its_successor(story):
    actor, connecting = connect_and_lose_the_reply(story)
    successor = story.connect(0)
    actor.reconnect()
    raised(connecting, Superseded)
    assert successor.begin_loop().result.number == 1


def test_a_delayed_hello_does_not_steal_the_session(story):
    (a,) = story.running(1)
    a.cut()
    story.wait()
    story.handle(Received(Link(999, 0), a.session.hello))
    assert a.barrier("sync").result.ok


def test_a_superseded_client_does_not_leave_as_if_all_were_well(story):
    story.connected(2)
    old = story.connect(1)
    story.connect(1)
    raised(old.leave(), Superseded)
