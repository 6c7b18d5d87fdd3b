"""Failed tasks and failed jobs."""

from asyncio import CancelledError

import pytest

from coordsvc_client import JobFailed, JobFinished, Preempted
from coordsvc_proto.admin import AbortJobRequest
from tests.scenarios.story import GRACE, raised

MISHAPS = {
    "was lost": lambda story, task: task.lose(),
    "restarted": lambda story, task: raised(story.restart(task).connecting, JobFailed),
    "failed: OSError: disk": lambda story, task: task.leave(OSError("disk")),
}


@pytest.mark.parametrize("mishap", MISHAPS)
def test_the_job_fails_with_a_task_that_is_not_recoverable(story, mishap):
    a, _ = story.connected(2)
    vital = story.connect(1, unrecoverable=True)
    story.next_round(a, vital)
    waits = [a.barrier("sync"), story.observer().wait_finished()]
    MISHAPS[mishap](story, vital)
    for call in [*waits, a.kv.try_get("key"), story.connect(0).connecting]:
        raised(call, JobFailed, f"task 1 is not recoverable, and {mishap}")


def test_a_vital_observer_may_reconnect_or_leave_but_not_die(story):
    (a,) = story.running(1)
    first, second = story.observer(unrecoverable=True), story.observer(unrecoverable=True)
    first.disconnect()
    first.reconnect()
    first.leave()
    story.wait(GRACE)
    assert a.barrier("sync").result.ok
    second.kill()
    story.wait(GRACE)
    raised(a.barrier("sync"), JobFailed, "observer 2 is not recoverable")


def test_the_job_fails_when_a_vital_observer_is_preempted(story):
    (a,) = story.running(1)
    for unrecoverable in (False, True):
        assert a.barrier("sync").result.ok
        observer = story.observer(unrecoverable=unrecoverable)
        observer.notify_preemption()
        raised(observer.leave(), Preempted)
    raised(a.barrier("sync"), JobFailed, "observer 2 is not recoverable, and was preempted")


def test_abort_reaches_everyone_even_those_away(story):
    a, b = story.running(2)
    waiting = b.barrier("sync")
    b.disconnect()
    assert a.abort("the loss is NaN").result is None
    assert a.leave().result is None
    b.reconnect()
    raised(waiting, JobFailed, "task 0 aborted it: the loss is NaN")
    assert story.status().state == "failed"


def test_a_client_that_never_heard_of_the_failure_hears_when_it_leaves(story):
    (a,) = story.running(1)
    story.command(AbortJobRequest("job", "out of budget"))
    raised(a.leave(), JobFailed, "out of budget")


@pytest.mark.parametrize(
    ("error", "shown"),
    [
        (ValueError("bad batch"), "ValueError: bad batch"),
        (SystemExit(3), "SystemExit: 3"),
        (ExceptionGroup("tasks", [KeyError("k")]), "KeyError: 'k'"),
        (ExceptionGroup("tasks", [Preempted(), KeyError("k")]), "KeyError: 'k'"),
        (ExceptionGroup("two", [OSError(), OSError()]), "ExceptionGroup: two (2 sub-exceptions)"),
        (KeyboardInterrupt(), "interrupted by Ctrl-C"),
        (CancelledError(), "interrupted by Ctrl-C or a cancellation"),
        (OSError("\udcff"), "OSError: \\udcff"),
    ],
)
def test_the_status_shows_a_task_s_error_even_after_its_restart(story, error, shown):
    _, b = story.running(2)
    assert b.leave(error).result is None
    assert story.status().tasks[1].state == "failed"
    story.restart(b)
    assert story.status().tasks[1].last_error == shown


@pytest.mark.parametrize(
    ("errors", "state"),
    [
        ([Preempted()], "left"),
        ([SystemExit(0), ExceptionGroup("inner", [Preempted(), Preempted()])], "left"),
        ([Preempted(), JobFinished()], "done"),
        ([SystemExit(0)], "done"),
    ],
)
def test_a_group_of_normal_ways_to_leave_is_no_failure(story, errors, state):
    _, b = story.running(2)
    assert b.leave(BaseExceptionGroup("tasks", errors)).result is None
    task = story.status().tasks[1]
    assert (task.state, task.last_error) == (state, None)
