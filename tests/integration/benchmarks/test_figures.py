"""The statistics and the verdicts, on figures whose answers are known."""

import sys

import pytest

from benchmarks.passages import passages, round_times
from benchmarks.processes import Failed
from benchmarks.results import Check, Repeat, Row, percentile
from benchmarks.runs import Run
from benchmarks.sections import barrier, growth, step_round
from benchmarks.sections.goodput.periods import Period, periods
from benchmarks.sections.parameter_server import transfer
from benchmarks.steps import STEP_SECONDS, Begun, Progress, longest_pause, progress_between
from benchmarks.systems import ASYNC, JAX, LIGHTHOUSE, TORCHFT
from benchmarks.table import markdown, show


def row_of(*repeats, tasks=64, system="ours", cpu=None, **fields):
    repeats = [Repeat(list(samples), cpu) for samples in repeats]
    return Row("what", system, tasks, "layout", repeats=repeats, **fields)


def test_each_repeat_has_one_say_in_the_median_and_every_sample_in_the_tail():
    row = row_of([1] * 98, [2], [3, 5, 70])
    assert (row.median, row.spread, row.p99) == (2, (1, 5), 5)
    assert percentile(range(1, 201), 99) == 198


@pytest.mark.parametrize(
    ("relation", "outcomes"),
    [("<", [True, False, False]), ("≤", [True, True, False]), ("≥", [False, True, True])],
)
def test_a_target_at_its_edge(relation, outcomes):
    assert [Check(value, "ratio", "", relation, 1).met for value in (0, 1, 2)] == outcomes


@pytest.mark.parametrize(
    ("tasks", "ours", "jax", "lighthouse", "verdict"),
    [
        (64, 3, 2, 4, "met"),
        (64, 4.1, 2, 5, "MISS"),
        (64, 3, 2, 3, "MISS"),
        (4, 3, 2, 1, "met"),
        (64, 3, 2, None, "not judged"),
        (64, 9, 2, None, "MISS"),
        (64, None, 2, 4, "MISS"),
    ],
)
def test_the_verdict_on_a_barrier_round(tasks, ours, jax, lighthouse, verdict):
    rows = {
        system: row_of([median]) if median else row_of([1], failure="timed out")
        for system, median in {ASYNC: ours, JAX: jax, LIGHTHOUSE: lighthouse}.items()
    }
    barrier.judge(rows, tasks)
    assert [row.verdict for row in rows.values()] == [verdict, "", ""]


@pytest.mark.parametrize(("ours", "verdict"), [(5, "met"), (5.1, "MISS")])
def test_a_round_is_judged_against_jax_and_only_shown_beside_torchft(ours, verdict):
    rows = {ASYNC: row_of([ours]), JAX: row_of([4]), TORCHFT: row_of([1])}
    step_round.judge(rows)
    assert [row.verdict for row in rows.values()] == [verdict, "", ""]
    assert [check.value for check in rows[ASYNC].checks] == [ours / 4, ours]


@pytest.mark.parametrize(("cost", "verdict"), [(11, "met"), (13, "MISS")])
def test_growth_is_that_of_a_whole_round(cost, verdict):
    cpu, traffic = row_of([1], tasks=100, cpu=cost), row_of([cost], tasks=100, unit="bytes")
    growth.judge(row_of([1], tasks=10, cpu=10), cpu)
    growth.judge(row_of([1], tasks=10, unit="bytes"), traffic)
    for row in (cpu, traffic):
        assert (row.checks[0].value, row.verdict) == (pytest.approx(cost), verdict)


def test_rounds_run_from_one_last_release_to_the_next():
    processes = [
        passages([[0, 10, 20, 35, 40], [1, 11, 22, 33, 41]]),
        passages([[2, 12, 21, 34, 42]]),
    ]
    assert round_times(processes, 3) == [10, 13]
    with pytest.raises(Failed, match="3 of 4 tasks"):
        round_times(processes, 4)


def test_a_barrier_that_lets_a_task_run_ahead_is_caught():
    with pytest.raises(Failed, match="before all had arrived"):
        round_times([passages([[0, 1, 2]]), passages([[0, 3, 4]])], 2)


def test_steps_that_are_run_again_are_no_progress():
    both = [(0, 0), (1, 1), (2, 2), (5, 1), (6, 2), (7, 3)]
    log = [Begun(time, step, 2, task, 0) for time, step in both for task in (0, 1)]
    log += [Begun(8, 3, 1, 0, 0), Begun(9, 4, 1, 0, 0)]
    assert progress_between(log, 0.5, 2.5) == Progress(2, steps=2, redone=0)
    assert progress_between(log, 2.5, 7.5) == Progress(5, steps=1, redone=2)
    assert progress_between(log, 7.5, 9.5) == Progress(2, steps=1, redone=1)
    with pytest.raises(Failed, match="no new step"):
        progress_between(log, 2.5, 6.5)


def test_a_pause_belongs_to_one_process_and_to_the_period_in_which_it_ends():
    starts = {10: [0, 1, 4, 5], 11: [0, 1], 12: [9, 11]}  # 12 is 11, restarted.
    log = sorted(Begun(time, 0, 1, 0, pid) for pid, times in starts.items() for time in times)
    pauses = [longest_pause(log, *period) for period in [(0, 3), (3, 4), (4, 11)]]
    assert [each + STEP_SECONDS for each in pauses] == pytest.approx([1, 3, 2])
    with pytest.raises(Failed, match="no step"):
        longest_pause(log, 6, 8)


@pytest.mark.parametrize(
    ("ours", "ray", "verdict"),
    [(6, 7, "met"), (6.1, 7, "MISS"), (5, 5, "MISS"), (5, 0, "not judged")],
)
def test_a_transfer_is_judged_against_both_yardsticks(ours, ray, verdict):
    actor = row_of([ray]) if ray else row_of(failure="no namespace")
    transfer.judge(row := row_of([ours]), row_of([3]), row_of([1]), actor)
    assert row.verdict == verdict


def test_figures_have_three_digits():
    seconds = [show(each, "seconds") for each in (0.99996, 0.0123456, 100.4, 0.00002)]
    assert seconds == ["1.00 s", "12.3 ms", "100 s", "20.0 µs"]


@pytest.mark.skipif(sys.platform != "linux", reason="a run reads /proc")
def test_a_later_run_replaces_only_its_own_rows(tmp_path):
    first, second = Run.begin("all"), Run.begin("some")
    first.rows = [row_of([1]), row_of([2], system="theirs")]
    second.rows = [row_of([3], checks=[Check(3, "ratio", "theirs", "≤", 1)])]
    for run in (first, second):
        run.save(tmp_path / run.command)
    loaded = [Run.load(tmp_path / name) for name in ("all", "some")]
    assert loaded == [first, second]
    ours, theirs = markdown(loaded).splitlines()[2:4]
    assert "| 3.00 s |" in ours
    assert ours.endswith("| 3.00x theirs | ≤ 1x theirs | **MISS** |")
    assert "| 2.00 s |" in theirs


def test_a_kill_s_cost_counts_the_retry_and_the_join_and_not_the_quicker_steps():
    def life(pid, task, *tries):
        return [Begun(time, step, size, task, pid) for time, step, size in tries]

    before = [(0, 0, 2), (1, 1, 2), (2, 2, 2)]
    alone = [(2.5, 2, 1), (3.25, 3, 1), (4, 4, 1)]
    after = [(4.75, 5, 2), *((1.5 + step, step, 2) for step in range(6, 13))]
    log = life(10, 0, *before, *alone, *after) + life(11, 1, *before) + life(12, 1, *after)
    [period] = periods(sorted(log), [0, 2.25, 13.5], workers=2)
    assert period == Period(
        seconds=11.5, steps=10, usual_step=1, windfall=0.5, longest_try=2.75, absence=2.5, redone=1
    )
