"""Random faults against the real core and the real client logic."""

import logging
import os
from collections import Counter

import pytest

from tests.simulation.run import FAULTS, RELAY_FAULTS, GroupsRun, Run
from tests.support.marks import slow

SEEDS = int(os.environ.get("COORDSVC_SEEDS", "2000"))
SEEDS_PER_TEST = 250
GROUP_SEEDS_PER_TEST = 125


@pytest.fixture(autouse=True)
def no_rollback_warnings(caplog):
    caplog.set_level(logging.ERROR, "coordsvc_client")


@pytest.mark.parametrize("first", [0, *slow(*range(SEEDS_PER_TEST, SEEDS, SEEDS_PER_TEST))])
def test_every_guarantee_holds(first):
    fired, outcomes = Counter(), Counter()
    for seed in range(first, first + SEEDS_PER_TEST):
        run = Run(seed)
        assert run.play() == {}, f"replay it with: python -m tests.simulation.run {seed}"
        fired += run.fired
        outcomes.update(each.outcome for each in run.cluster.history.operations)
    assert set(fired) == {*FAULTS, *RELAY_FAULTS}
    assert {"UNSYNCED", "BARRIER_TIMEOUT", "SUPERSEDED", "PREEMPTED", "cancelled"} <= set(outcomes)
    assert outcomes["uncertain"], "no task was lost in the middle of rnd.end"


@pytest.mark.parametrize(
    "first", [0, *slow(*range(GROUP_SEEDS_PER_TEST, SEEDS, GROUP_SEEDS_PER_TEST))]
)
def test_every_guarantee_holds_with_groups(first):
    fired, log = Counter(), []
    for seed in range(first, first + GROUP_SEEDS_PER_TEST):
        run = GroupsRun(seed)
        assert run.play() == {}, f"replay it with: python -m tests.simulation.run {seed} groups"
        fired += run.fired
        log += run.cluster.log
    assert set(fired) >= set(FAULTS)
    assert set(fired) & set(RELAY_FAULTS)
    for sign in ("of its group dropped out", "shares the preemption notice", "rejoined"):
        assert any(sign in line for line in log), sign


def test_a_seed_replays_exactly():
    first, second = Run(7, faults=10), Run(7, faults=10)
    first.play()
    second.play()
    assert first.cluster.log == second.cluster.log
    assert first.cluster.history.operations == second.cluster.history.operations
    assert first.fired


@pytest.mark.slow
def test_memory_stays_flat_over_many_rounds_names_and_restarts():
    run = Run(1, steps=1000, faults=300, tasks=3)
    run.kinds = ["kill", "kill all", "duplicate", "lose replies"]
    run.features = {"setup", "pairs", "side", "counter", "watch", "end"}
    assert run.play(sample_memory_every=20) == {}
    assert len(run.cluster.workers) > 100
    assert len(run.cluster.history.memory) > 40
