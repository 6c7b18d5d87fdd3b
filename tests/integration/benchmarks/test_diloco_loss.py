"""How the comparison of losses counts the batches of a job with kills."""

import pytest

from benchmarks.diloco_loss.log import Entry, came_back, trained
from benchmarks.processes import Failed

WINDOW = 4


def batches(pid, steps):
    return [Entry("batch", 0, pid, step, step) for step in steps]


KILLED = [*batches(10, range(6)), Entry("kill", 0, 10, 6, 0)]


def test_a_victim_s_last_window_does_not_count():
    kept = trained([*KILLED, *batches(11, range(10, 12))], WINDOW)
    assert [each.step for each in kept] == [0, 1, 2, 3, 10, 11]


def test_a_batch_that_counts_twice_fails_the_run():
    with pytest.raises(Failed, match="twice"):
        trained([*KILLED, *batches(11, [3])], WINDOW)


@pytest.mark.parametrize(("pid", "step", "tasks"), [(11, 11, [0]), (11, 10, []), (10, 11, [])])
def test_a_task_came_back_if_a_new_process_ran_the_last_step(pid, step, tasks):
    assert came_back([*KILLED, *batches(pid, [step])], steps=12) == tasks
