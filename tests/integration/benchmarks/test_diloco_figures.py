"""The figures of the slow link, on logs whose answers are known."""

import pytest

from benchmarks.processes import Failed
from benchmarks.programs.diloco.plan import MEMBERS, Plan
from benchmarks.sections.diloco import figures
from benchmarks.slow_link import Delivery
from benchmarks.steps import STEP_SECONDS, Begun


def log_of(times, tasks=range(MEMBERS), steps=None):
    """The times are in steps."""
    pairs = list(zip(times, steps or range(len(times)), strict=True))
    return [Begun(at * STEP_SECONDS, step, MEMBERS, x, x) for at, step in pairs for x in tasks]


def test_only_a_steps_nominal_time_within_the_period_is_computing():
    log = log_of([0, 1, 5], [0]) + log_of([0], [1]) + log_of(range(6), [2])
    share = figures.computing(log, [0, 1], 0.5 * STEP_SECONDS, 5.5 * STEP_SECONDS)
    assert share == pytest.approx((2 + 0.5) / 2 / 5)


def test_repeated_steps_are_those_of_the_survivor_with_the_most():
    log = log_of(range(4), [0], [0, 1, 1, 2]) + log_of(range(4), [1], [0, 1, 0, 1])
    log += log_of(range(4), [2], [0, 0, 0, 0])
    assert figures.repeated(log, [0, 1]) == 2
    with pytest.raises(Failed, match="made again"):
        figures.require_no_fault(log)


@pytest.mark.parametrize(("first_arrival", "steps"), [(3, 3.0), (1, 4.0)], ids=["late", "early"])
def test_an_average_lasts_from_the_deltas_or_the_first_bytes_to_the_last(first_arrival, steps):
    def sent(at, target, payload):
        return Delivery(at * STEP_SECONDS, 0, target, payload + 60, payload)

    arrays = [sent(first_arrival, 1, 3000), sent(5, 1, 3000)]
    others = [sent(5.5, 1, 0), sent(5.5, MEMBERS, 3000)]
    plan, log = Plan(leaves=2, window=6, delay=4), log_of(range(6))
    traffic = figures.traffic(plan, log, arrays + others, 0, 6 * STEP_SECONDS)
    assert traffic == pytest.approx((9240 / MEMBERS, steps * STEP_SECONDS, 6000 / MEMBERS))
