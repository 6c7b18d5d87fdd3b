"""Keys, reports and status."""

import math

from coordsvc_client import InvalidRequest, KeyExists, KeyTimeout
from coordsvc_client._host.blocking import run_blocking
from coordsvc_proto import limits
from tests.scenarios.story import GRACE, raised


def test_keys(story):
    a, b = story.connected(2)
    reading = b.kv.get("model/2")
    assert story.status().tasks[1].waiting_at == "key model/2"
    a.kv.set("model/2", b"two")
    assert reading.result == b"two"
    raised(b.kv.set("model/2", b"again"), KeyExists, "overwrite=True")
    b.kv.set("model/2", b"", overwrite=True)
    b.kv.set("model/1", b"one")
    b.kv.set("other", b"")
    assert list(a.kv.list("model/").result.items()) == [("model/1", b"one"), ("model/2", b"")]
    a.kv.delete("model/1")
    assert a.kv.delete("model/1").result is a.kv.try_get("model/1").result is None


def test_a_key_wait_times_out_or_is_cancelled_without_dropping_the_task(story):
    (a,) = story.running(1)
    reading = a.kv.get("never", timeout=5)
    a.cancel(a.kv.get("never"))
    story.wait(5)
    raised(reading, KeyTimeout, "'never'")
    assert story.status().tasks[0].waiting_at is None
    assert a.barrier("sync").result.ok


def test_a_lost_client_holds_no_deleted_value_and_waits_on_when_it_is_back(story):
    (a,) = story.connected(1)
    observer = story.observer()
    waits = {key: observer.kv.get(key) for key in ("in its grace", "after it")}
    observer.disconnect()
    for key in waits:
        a.kv.set(key, b"bulky")
        a.kv.delete(key)
        story.wait(GRACE)
    assert "bulky" not in repr(run_blocking(story.store.load()))
    a.kv.set("in its grace", b"early")
    observer.reconnect()
    a.kv.set("after it", b"late")
    assert [each.result for each in waits.values()] == [b"early", b"late"]


def test_counters(story):
    (a,) = story.connected(1)
    assert [a.kv.increment("n").result, a.kv.increment("n", by=-3).result] == [1, -2]
    a.kv.set("text", b"1 2")
    raised(a.kv.increment("text"), InvalidRequest, "not a decimal integer")
    a.kv.increment("big", by=2**63 - 1)
    raised(a.kv.increment("big"), InvalidRequest, "64-bit")
    assert a.kv.get("big").result == b"%d" % (2**63 - 1)


def test_tasks_report_at_their_own_pace(story):
    a, b, _ = story.running(3)
    for step in range(300):
        a.report({"loss": 300 - step}, step=step)
        if step % 10 == 0:
            b.report({"loss": 3, "grad": math.nan}, step=step)
    status = story.status()
    assert [task.step for task in status.tasks.values()] == [299, 290, None]
    assert (status.tasks[0].metrics, status.tasks[2].metrics) == ({"loss": 1}, {})
    assert [each.step for each in status.tasks[0].history] == list(range(200, 300))
    loss = status.metrics["loss"]
    assert (loss.mean, loss.min, loss.max, loss.count) == (2, 1, 3, 2)
    assert math.isnan(status.metrics["grad"].max)


def test_a_long_outage_loses_history_but_no_latest_value(story):
    (a,) = story.running(1)
    a.stream.loses_replies = True
    a.report({"sent twice": 1})
    a.disconnect()
    a.report({"rare": 7})
    for step in range(10 * limits.MAX_HISTORY_REPORTS):
        a.report({"loss": step}, step=step)
    assert len(a.session._samples) == limits.MAX_HISTORY_REPORTS
    a.reconnect()
    assert story.status().tasks[0].metrics == {"sent twice": 1, "rare": 7, "loss": 999}


def test_a_resent_report_is_counted_once(story):
    (a,) = story.running(1)
    a.stream.loses_replies = True
    a.report({"loss": 1})
    a.cut()
    story.wait()
    assert len(story.status().tasks[0].history) == 1


def test_a_brief_status_has_the_job_and_the_caller_alone(story):
    a, b = story.running(2, step=7)
    for task in (a, b):
        task.report({"loss": task.task_id}, step=7)
    a.barrier("sync")
    status = b.status(brief=True).result
    assert (status.state, status.round, status.step, status.synced) == ("running", 1, 7, 2)
    assert (list(status.tasks), status.waits, status.metrics) == ([1], (), {})
    own = status.tasks[1]
    assert (own.state, own.metrics, own.history) == ("synced", {"loss": 1}, ())
    assert story.observer().status(brief=True).result.tasks == {}
