"""A store that remembers less than a client has seen, on the real core and client."""

from copy import deepcopy

import pytest

from coordsvc_client import JobFailed, Superseded
from coordsvc_proto import limits
from tests.scenarios.story import Story, raised

LOST = "store has lost writes that"


@pytest.fixture
def story():
    story = Story()
    yield story
    story.close()


def put_back(story, copy):
    story.store = copy
    story.restart_coordinator()


def test_a_client_that_is_ahead_fails_the_job_for_everyone(story):
    ahead, behind = story.running(2)
    copy = deepcopy(story.store)
    assert ahead.barrier("alone", tasks=[0]).result.ok
    put_back(story, copy)
    for task in (ahead, behind):
        raised(task.barrier("sync"), JobFailed, f"{LOST} task 0 had seen")


def test_it_is_noticed_after_the_count_of_writes_has_caught_up(story):
    ahead, behind = story.running(2)
    copy = deepcopy(story.store)
    ahead.kv.set("key", b"first history")
    ahead.disconnect()
    put_back(story, copy)
    for _ in range(5):
        assert behind.kv.set("key", b"second history", overwrite=True).result is None
    story.restart_coordinator()
    ahead.reconnect()
    raised(ahead.kv.get("key"), JobFailed, LOST)


def test_a_value_that_was_only_read_counts_as_seen(story):
    writer, reader = story.running(2)
    copy = deepcopy(story.store)
    writer.kv.set("key", b"value")
    assert reader.kv.try_get("key").result == b"value"
    writer.kill()
    put_back(story, copy)
    raised(reader.kv.try_get("key"), JobFailed, f"{LOST} task 1 had seen")


def test_an_incarnation_that_the_store_has_lost_is_not_taken_for_superseded(story):
    (old,) = story.running(1)
    copy = deepcopy(story.store)
    new = story.restart(old)
    put_back(story, copy)
    raised(new.begin_loop(), JobFailed, LOST)


def test_a_job_that_lost_nothing_goes_on(story):
    (task,) = story.running(1)
    other = story.observer(job="other")
    copy = deepcopy(story.store)
    other.kv.set("key", b"")
    assert task.status().result.round == 1
    put_back(story, copy)
    raised(other.kv.get("key"), JobFailed, f"{LOST} an observer had seen")
    assert task.barrier("sync").result.ok


def test_starts_are_remembered_up_to_the_limit(story, monkeypatch):
    monkeypatch.setattr(limits, "MAX_REMEMBERED_STARTS", 3)
    busy, back_in_time, too_late = story.running(3)
    back_in_time.disconnect()
    too_late.disconnect()
    sizes = []
    for restarts in range(1, 9):
        story.restart_coordinator()
        assert busy.kv.increment("restarts").result == restarts
        if restarts == 2:
            back_in_time.reconnect()
        sizes.append(story.coordinator_size())
    too_late.reconnect()
    raised(too_late.status(), Superseded, "MAX_REMEMBERED_STARTS")
    assert back_in_time.status().result.tasks[1].state == "synced"
    assert sizes[-1] == sizes[-2] == sizes[-3]
