"""Each limit refuses by name, and leaves everything else as it was."""

import re
from pathlib import Path

import pytest

from coordsvc_client import BarrierTimeout, InvalidRequest, Superseded, Unsynced
from coordsvc_proto import limits
from tests.scenarios.story import raised


@pytest.fixture
def lower(monkeypatch):
    return lambda name, value: monkeypatch.setattr(limits, name, value)


def test_the_manual_lists_every_limit_with_its_value():
    page = (Path(__file__).parents[2] / "docs/reference/limits.md").read_text()
    rows = re.findall(r"^\| `(MAX_\w+)` \| ([\d,]+)( KiB| MiB)? \|", page, re.MULTILINE)
    units = {"": 1, " KiB": 2**10, " MiB": 2**20}
    listed = {name: int(number.replace(",", "")) * units[unit] for name, number, unit in rows}
    assert listed == {name: value for name, value in vars(limits).items() if name[:4] == "MAX_"}


def test_names_payloads_values_and_steps(story):
    (a,) = story.running(1)
    name = "é" * (limits.MAX_NAME_BYTES // 2)
    assert a.barrier(name, payload=bytes(limits.MAX_PAYLOAD_BYTES)).result.ok
    for call, limit in [
        (a.barrier(name + "x"), "MAX_NAME_BYTES"),
        (a.kv.get(name + "x"), "MAX_NAME_BYTES"),
        (a.barrier("sync", payload=bytes(limits.MAX_PAYLOAD_BYTES + 1)), "MAX_PAYLOAD_BYTES"),
        (a.kv.set("key", bytes(limits.MAX_VALUE_BYTES + 1)), "MAX_VALUE_BYTES"),
        (a.barrier("sync", tasks=range(10**12)), "MAX_TASKS"),
        (a.barrier("sync", tasks=[0, 2**40]), "MAX_TASKS"),
        (a.begin_loop(step=2**64), "MAX_STEP"),
    ]:
        raised(call, InvalidRequest, limit)
    assert a.barrier("sync").result.ok


def test_gathered_payloads_refuse_only_the_arrival_that_overflows(story, lower):
    lower("MAX_GATHERED_BYTES", 10)
    a, b = story.running(2)
    first = a.barrier("sync", payload=bytes(6))
    raised(b.barrier("sync", payload=bytes(5)), InvalidRequest, "MAX_GATHERED_BYTES")
    assert b.barrier("sync", payload=bytes(4)).result == first.result


def test_keys(story, lower):
    lower("MAX_KEYS", 2)
    lower("MAX_KEY_SPACE_BYTES", 10)
    (a,) = story.connected(1)
    a.kv.set("a", b"1234")
    a.kv.set("b", b"1234")
    raised(a.kv.increment("c"), InvalidRequest, "MAX_KEYS")
    raised(a.kv.set("a", b"12345", overwrite=True), InvalidRequest, "MAX_KEY_SPACE_BYTES")
    a.kv.delete("b")
    a.kv.set("c", b"4321")
    assert a.kv.list("").result == {"a": b"1234", "c": b"4321"}


def test_jobs_and_metadata(story, lower):
    lower("MAX_JOBS", 1)
    lower("MAX_JOB_METADATA_BYTES", 10)
    a = story.connect(0, num_tasks=2, metadata=bytes(6))
    raised(story.connect(0, job="other", num_tasks=1).connecting, InvalidRequest, "MAX_JOBS")
    raised(story.connect(1, metadata=bytes(6)).connecting, InvalidRequest, "MAX_JOB_METADATA_BYTES")
    assert story.restart(a, metadata=bytes(10)).connecting.result.incarnation == 2


def test_a_lost_observer_makes_room(story, lower):
    lower("MAX_OBSERVERS", 1)
    first = story.observer()
    raised(story.observer().connecting, InvalidRequest, "MAX_OBSERVERS")
    first.lose()
    assert story.observer().kv.list("").result == {}
    first.reconnect()
    raised(first.kv.list(""), Superseded, "MAX_OBSERVERS")


def test_open_waits(story, lower):
    lower("MAX_OPEN_WAITS", 2)
    (a,) = story.running(1)
    first = a.kv.get("key")
    a.wait_finished()
    for call in (a.kv.get("key"), a.wait_finished(), a.do(a.round.wait_departure())):
        raised(call, InvalidRequest, "MAX_OPEN_WAITS")
    a.kv.set("key", b"value")
    assert first.result == b"value"


def test_a_burst_of_calls_is_paced_and_not_refused(story, lower):
    lower("MAX_OPEN_CALLS", 4)
    (a,) = story.connected(1)
    calls = [a.spawn(a.client.kv.increment("count")) for _ in range(50)]
    story.wait()
    assert [call.result for call in calls] == list(range(1, 51))


def test_a_burst_of_calls_survives_a_reconnect(story, lower):
    lower("MAX_OPEN_CALLS", 4)
    (a,) = story.connected(1)
    a.stream.loses_replies = True
    calls = [a.kv.increment("count") for _ in range(50)]
    a.cut()
    story.wait()
    assert [call.result for call in calls] == list(range(1, 51))


def test_an_abandoned_side_barrier_makes_room(story, lower):
    lower("MAX_SIDE_BARRIERS", 1)
    a, _ = story.running(2)
    first = a.do(a.round.side_barrier("first"))
    raised(a.do(a.round.side_barrier("second")), InvalidRequest, "MAX_SIDE_BARRIERS")
    a.cancel(first)
    assert a.do(a.round.side_barrier("second")).pending


@pytest.mark.parametrize("limit", ["MAX_UNCLAIMED_RELEASES", "MAX_UNCLAIMED_BYTES"])
def test_the_oldest_unclaimed_side_release_is_forgotten(story, lower, limit):
    lower(limit, 1)
    a, b = story.running(2)
    for name in ("first", "second"):
        a.do(a.round.side_barrier(name, timeout=0))
        b.do(b.round.side_barrier(name, payload=b"b"))
    assert a.do(a.round.side_barrier("first")).pending
    assert a.do(a.round.side_barrier("second")).result.ok


def test_classic_barriers_go_on_past_the_records_in_constant_memory(story, lower):
    lower("MAX_SETUP_RECORDS", 3)
    a, b = story.connected(2)
    sizes = []
    for use in range(1000):
        first = a.barrier(f"step {use}")
        assert b.barrier(f"step {use}").result == first.result
        if use % 50 == 0:
            sizes.append(story.coordinator_size())
    assert max(sizes[10:]) <= 1.1 * max(sizes[:10])
    b = story.restart(b)
    assert all(b.barrier(f"step {use}").result.replayed for use in range(3))
    unrecorded = b.barrier("step 3", timeout=1)
    story.wait(1)
    raised(unrecorded, BarrierTimeout, "MAX_SETUP_RECORDS")


def test_a_task_too_many_timeouts_behind_drops_out(story, lower):
    lower("MAX_MISSED_TIMEOUTS", 2)
    a, b = story.running(2)
    for _ in range(3):
        a.barrier("sync", timeout=0)
    raised(b.barrier("sync"), Unsynced, "MAX_MISSED_TIMEOUTS")


def test_metric_names_and_history(story, lower):
    lower("MAX_METRICS", 2)
    lower("MAX_JOB_HISTORY_VALUES", 8)
    a, _ = story.connected(2)
    for step in range(5):
        a.report({"x": 1, "y": 2}, step=step)
    with pytest.raises(InvalidRequest, match="MAX_METRICS"):
        a.report({"z": 3})
    assert [each.step for each in story.status().tasks[0].history] == [3, 4]
    a.report({"y": 2})
    story.restart(a).report({"z": 3})
    assert story.status().tasks[0].metrics == {"y": 2, "z": 3}


def test_error_text_is_cut_and_says_so(story):
    (a,) = story.running(1)
    a.leave(ValueError("é" * limits.MAX_ERROR_BYTES))
    shown = story.status().tasks[0].last_error
    assert shown.endswith("[cut at the limit MAX_ERROR_BYTES = 8,192]")
    assert len(shown.encode()) <= limits.MAX_ERROR_BYTES
