"""Sizes, observers, and the isolation of jobs."""

import pytest

from coordsvc.core import Refused
from coordsvc_client import InvalidRequest
from tests.scenarios.story import raised


@pytest.mark.parametrize(
    ("size", "job_has"), [("num_tasks", 3), ("min_tasks", 1), ("max_tasks", 3)]
)
def test_a_task_with_another_size_is_refused_with_both_values(story, size, job_has):
    story.running(3)
    refused = story.connect(1, **{size: 2}).connecting
    raised(refused, InvalidRequest, f"has {size} = 2, but job 'job' has {size} = {job_has}")
    assert story.status().synced == 3


@pytest.mark.parametrize(
    ("task_id", "sizes", "complaint"),
    [
        (0, {}, "must give the job's size"),
        (2, {"num_tasks": 2}, "max_tasks = 2"),
        (0, {"num_tasks": 2, "min_tasks": 3}, "out of order"),
        (0, {"num_tasks": 2, "max_tasks": 1}, "out of order"),
    ],
)
def test_a_refused_first_task_leaves_no_job_behind(story, task_id, sizes, complaint):
    raised(story.connect(task_id, **sizes).connecting, InvalidRequest, complaint)
    assert isinstance(story.status(), Refused)


def test_an_observer_may_come_first_and_is_in_no_barrier(story):
    observer = story.observer()
    raised(observer.barrier("ready"), InvalidRequest, "an observer is in no barrier")
    story.connect(0, num_tasks=2).begin_loop()
    assert story.connect(1).begin_loop().result.members == (0, 1)
    assert [each.state for each in observer.status().result.observers] == ["observing"]


def test_jobs_share_nothing(story):
    story.exempt_from = {"fencing"}  # One history holds two jobs here.
    ours, theirs = (story.connect(0, job=name, num_tasks=1) for name in ("job", "other"))
    ours.kv.set("key", b"ours")
    assert theirs.kv.try_get("key").result is None
    theirs.abort("enough")
    assert ours.barrier("ready").result.ok
