"""`train_diloco` under random faults. COORDSVC_TRAIN_SEEDS sets the number of mixed runs."""

import logging
import os
from collections import Counter

import pytest

pytest.importorskip("jax")
from tests.simulation.diloco.runs import FAULTS, KINDS

SEEDS = int(os.environ.get("COORDSVC_TRAIN_SEEDS", "1000"))


@pytest.fixture(autouse=True)
def no_warnings(caplog):
    caplog.set_level(logging.ERROR, "coordsvc_client")


def play(kind, seeds):
    happened = Counter()
    for seed in seeds:
        run = KINDS[kind](seed)
        assert run.play() == {}, f"replay: python -m tests.simulation.diloco.runs {seed} {kind}"
        happened += run.fired + run.network.met
    return happened.keys()


def test_members_agree_and_no_batch_or_step_counts_twice_under_every_fault():
    assert {*FAULTS, "a window goes on", "last replay"} <= play("mixed", range(50))


def test_with_no_fault_every_step_has_its_batch():
    assert "inner step" in play("no-faults", range(5))


def test_nobody_waits_for_a_slow_member_at_adaptive_pace():
    assert "a step is skipped" in play("slow-member", range(4))


def test_a_pause_that_all_share_costs_no_step_at_adaptive_pace():
    assert "pause of all" in play("shared-pause", range(2))


def test_a_member_that_is_only_slow_is_not_excluded():
    assert "a window goes on" in play("late-member", range(2))


def test_nobody_waits_for_a_joiner():
    assert {"kill", "last replay", "a step is skipped"} <= play("rejoin", range(6))


def test_a_window_outlasts_more_deaths_than_max_retries():
    assert "kill" in play("many-deaths", range(2))


def test_the_rest_finish_without_those_whose_links_are_bad():
    assert {"refuses", "stalls", "loses"} <= play("bad-links", range(10))


def test_a_notice_cuts_a_long_window_short():
    assert {"preempt", "preempt all"} <= play("preemptions", range(4))


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_more_seeds(kind):
    assert play(kind, range(SEEDS // (2 if kind == "mixed" else 20)))
