"""A simulator that finds nothing proves nothing, so it must catch each of these."""

import logging

import pytest

pytest.importorskip("jax")
from coordsvc_client.jax._diloco import driver, windows
from coordsvc_client.jax._diloco.windows import Progress, Windows
from coordsvc_client.jax._lockstep import events as on
from tests.simulation.diloco.runs import KINDS
from tests.simulation.test_planted_bugs import wrap


def a_new_round_begins_the_window_again(monkeypatch):
    def begin(original, windows, next_batch):
        original(windows, next_batch)
        windows._index = windows._start

    wrap(monkeypatch, Windows, "begin", begin)


def a_card_hides_the_batches_in_use(monkeypatch):
    monkeypatch.setattr(Windows, "progress", property(lambda windows: Progress(windows._start)))


def one_that_comes_back_keeps_its_work(monkeypatch):
    def observe(original, windows, event, now):
        original(windows, event, now)
        return False

    wrap(monkeypatch, Windows, "observe", observe)


def a_retry_takes_the_delta_again(monkeypatch):
    def observe(original, windows, event, now):
        windows._has_delta &= not isinstance(event, on.RoundBegan)
        return original(windows, event, now)

    wrap(monkeypatch, Windows, "observe", observe)


def a_newcomer_has_the_weight_of_the_others(monkeypatch):
    def on_step(original, windows, move, seconds):
        skipped = move.index - windows._start - windows._steps_run
        windows._unmerged = [each + skipped for each in windows._unmerged]
        original(windows, move, seconds)

    wrap(monkeypatch, Windows, "on_step", on_step)


def nobody_looks_at_the_clock(monkeypatch):
    monkeypatch.setattr(Windows, "_first_to_arrive", lambda windows: None)


def the_fastest_look_at_the_clock_too(monkeypatch):
    monkeypatch.setattr(windows, "_SLOWER_FROM", 0)


def every_death_counts_as_a_retry(monkeypatch):
    def on_cards(original, windows, event):
        original(windows, event)
        windows.has_advanced = False

    wrap(monkeypatch, Windows, "_on_cards", on_cards)


def a_window_outlasts_a_notice(monkeypatch):
    monkeypatch.setattr(driver, "_SECONDS_AFTER_A_NOTICE", 1000)


BUGS = [
    (a_new_round_begins_the_window_again, "mixed", "repeats inner step"),
    (a_card_hides_the_batches_in_use, "mixed", "entered the model twice"),
    (one_that_comes_back_keeps_its_work, "mixed", "and it ran"),
    (a_retry_takes_the_delta_again, "mixed", "takes a second delta"),
    (a_newcomer_has_the_weight_of_the_others, "rejoin", "has the weight"),
    (nobody_looks_at_the_clock, "rejoin", "waited for"),
    (nobody_looks_at_the_clock, "slow-member", "waited for"),
    (the_fastest_look_at_the_clock_too, "shared-pause", "skips inner step"),
    (every_death_counts_as_a_retry, "many-deaths", "again and again"),
    (a_window_outlasts_a_notice, "preemptions", "lost a window"),
]


@pytest.mark.parametrize(("plant", "kind", "complaint"), BUGS)
def test_the_simulator_catches(monkeypatch, caplog, plant, kind, complaint):
    caplog.set_level(logging.ERROR, "coordsvc_client")
    plant(monkeypatch)
    assert any(complaint in str(KINDS[kind](seed).play()) for seed in range(100))
