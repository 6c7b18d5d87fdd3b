"""Leaving, finishing, and being forgotten."""

from coordsvc.core import Refused
from coordsvc_client import CoordinatorUnavailable, JobFailed, JobFinished
from coordsvc_proto.admin import DeleteJobRequest
from tests.scenarios.story import GRACE, raised


def test_the_job_is_finished_once_it_is_cold_and_a_member_is_done(story):
    a, b = story.running(2)
    observer = story.observer()
    finished, key = observer.wait_finished(), observer.kv.get("never")
    a.kv.set("result", b"42")
    assert a.leave().result is None
    assert finished.pending
    b.kill()
    story.wait(GRACE)
    assert finished.result is None
    raised(key, JobFinished)
    assert observer.kv.get("result").result == b"42"
    raised(story.connect(1).connecting, JobFinished, "coordsvc delete job")


def test_being_done_counts_only_for_the_last_round(story):
    a, b = story.running(2)
    a.leave()
    story.next_round(b)
    b.lose()
    assert story.status().state == "cold"


def test_being_done_counts_only_for_the_incarnation_that_was_in_the_round(story):
    a, b = story.running(2)
    story.restart(b).leave(SystemExit(0))
    a.lose()
    assert story.status().state == "cold"
    a.reconnect()
    a.leave()
    assert story.status().state == "finished"


def test_a_task_is_done_and_is_killed_before_it_exits(story):
    a, b = story.running(2)
    a.leave()
    latecomer = story.restart(a).begin_loop()
    b.lose()
    raised(latecomer, JobFinished)


def test_a_job_without_rounds_is_finished_when_every_task_is_done(story):
    a, b = story.connected(2)
    a.leave()
    b.leave(ValueError())
    assert story.status().state == "cold"
    story.restart(b).leave(SystemExit(0))
    assert story.status().state == "finished"


def test_leaving_as_done_waits_for_a_coordinator_that_is_down(story):
    a, b = story.running(2)
    story.crash_coordinator()
    done, failed = a.leave(), b.leave(ValueError())
    story.wait(20)
    assert done.pending
    assert failed.result is None
    story.start_coordinator()
    story.wait(story.timing.recovery_grace)
    assert done.result is None
    assert story.status().state == "finished"


def test_but_no_longer_than_connect_timeout(story):
    a = story.connect(0, num_tasks=1, connect_timeout=5)
    story.crash_coordinator()
    done = a.leave()
    story.wait(5.1)
    raised(done, CoordinatorUnavailable)


def test_a_lost_acknowledgement_of_leaving_is_given_again(story):
    (a,) = story.running(1)
    a.stream.loses_replies = True
    done = a.leave()
    a.cut()
    story.wait()
    assert done.result is None


def test_a_job_is_deleted_and_its_name_reused_while_an_old_client_reconnects(story):
    story.exempt_from = {"fencing"}  # One history holds two jobs here.
    old, other = story.connected(2)
    old.kv.set("key", b"old")
    old.disconnect()
    waiting, told = old.kv.get("never"), other.kv.get("never")
    story.command(DeleteJobRequest("job"))
    raised(told, JobFailed, "was deleted")
    new = story.connect(0, num_tasks=5)
    old.reconnect()
    raised(waiting, JobFailed)
    assert new.kv.try_get("key").result is None


def test_a_job_expires_only_after_its_last_client_has_gone(story):
    (a,) = story.running(1)
    observer = story.observer()
    a.leave()
    story.wait(2 * story.timing.job_ttl)
    observer.leave()
    story.wait(story.timing.job_ttl - 1)
    assert story.status().state == "finished"
    story.wait(1)
    assert isinstance(story.status(), Refused)
