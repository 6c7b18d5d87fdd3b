"""`train` under random faults. COORDSVC_TRAIN_SEEDS sets the number of runs of each kind."""

import logging
import os
from collections import Counter
from itertools import product

import pytest

pytest.importorskip("jax")
from tests.simulation.training.background_runs import STAGES, STRIKES
from tests.simulation.training.kinds import KINDS
from tests.simulation.training.run import MANNERS, TRAINING_FAULTS, TrainingRun

SEEDS = int(os.environ.get("COORDSVC_TRAIN_SEEDS", "1000"))


@pytest.fixture(autouse=True)
def no_warnings(caplog):
    caplog.set_level(logging.ERROR, "coordsvc_client")


def play(kind, seeds):
    """How often each fault fired, each kind of bad link got in the way, and a job rolled back."""
    happened = Counter()
    for seed in seeds:
        run = KINDS[kind](seed)
        assert run.play() == {}, f"replay: python -m tests.simulation.training.kinds {seed} {kind}"
        happened += run.fired + run.network.met
        happened.update(each.event for each in run.cluster.history.events)
    return happened


def test_the_final_weights_are_those_of_a_run_with_no_fault():
    assert {*TRAINING_FAULTS, *MANNERS, "rolled_back"} <= play("mixed", range(60)).keys()


def test_the_fewest_workers_give_way_to_bad_links_and_the_rest_finish():
    assert {*MANNERS, "dropped_out"} <= play("bad-links", range(20)).keys()


def test_preemptions_lose_no_step():
    assert {"preempt", "preempt all"} <= play("preemptions", range(20)).keys()


def test_a_member_that_miscomputes_is_healed_before_anything_is_saved_or_returned():
    assert {"miscompute", "dropped_out"} <= play("healing", range(15)).keys()


def test_background_joins_under_every_fault():
    happened = play("background-mixed", range(25))
    for kind in ("bad-links", "preemptions", "healing"):
        happened += play(f"background-{kind}", range(4))
    assert {*STAGES, "several join at once", "the job ends meanwhile"} <= happened.keys()


def test_every_fault_at_every_stage_of_a_background_join():
    pairs = set(product(STRIKES, STAGES))
    assert pairs <= play("background-stages", range(len(pairs))).keys()


def test_no_member_waits_for_a_joiner_that_compiles_or_freezes():
    assert {"compilation", "freeze the joiner"} <= play("background-calm", range(4)).keys()


def test_an_unfit_joiner_falls_back_on_a_copy():
    assert {"too slow", "replays wrongly"} <= play("background-unfit", range(2)).keys()


def test_groups_under_every_fault():
    assert {*TRAINING_FAULTS, "a word is withdrawn"} <= play("groups", range(40)).keys()


# Runs with background joins are several times as long.
BATCHES = [
    (kind, range(first, first + (50 if kind.startswith("background") else 250)))
    for kind in KINDS
    for first in range(0, SEEDS, 250)
]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "seeds"), BATCHES, ids=str)
def test_more_seeds(kind, seeds):
    assert play(kind, seeds)


def test_a_superseded_worker_that_holds_the_final_state_does_not_exit_as_done():
    assert "duplicate" in play("mixed", [947])


def test_a_seed_replays_exactly():
    first, second = TrainingRun(8), TrainingRun(8)
    first.play()
    second.play()
    assert (first.cluster.log, first.attempts) == (second.cluster.log, second.attempts)
    assert first.fired
