"""A simulator that finds nothing proves nothing, so it must catch each of these."""

import logging
from dataclasses import replace

import pytest

pytest.importorskip("jax")
from coordsvc_client.jax._checkpoint.policy import SavePolicy
from coordsvc_client.jax._checkpoint.saver import Saver
from coordsvc_client.jax._data_parallel.groups import agreement
from coordsvc_client.jax._data_parallel.groups import driver as group_driver
from coordsvc_client.jax._job_keys import JobKeys
from coordsvc_client.jax._lockstep import effects as do
from coordsvc_client.jax._lockstep import events as on
from coordsvc_client.jax._lockstep import link_faults
from coordsvc_client.jax._lockstep.catch_up import CatchUp
from coordsvc_client.jax._lockstep.machine import Member
from coordsvc_client.jax._lockstep.verification import Verification
from tests.simulation.training.kinds import KINDS


def wrap(monkeypatch, owner, name, wrapper):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kw: wrapper(original, *args, **kw))


def omit(monkeypatch, kind):
    def handle(original, *arguments):
        return tuple(each for each in original(*arguments) if not isinstance(each, kind))

    wrap(monkeypatch, Member, "handle", handle)


def a_member_commits_although_another_objects(monkeypatch):
    def on_vote(original, member, event):
        if member._request.ballot.objection is None:
            event = replace(event, release=replace(event.release, objected=(), departed=()))
        return original(member, event)

    wrap(monkeypatch, Member, "_on_vote", on_vote)


def a_failed_step_is_not_run_again(monkeypatch):
    omit(monkeypatch, do.RepeatStep)


def a_failed_copy_counts_as_one(monkeypatch):
    def handle(original, member, event, now):
        return original(member, on.Copied() if isinstance(event, on.CopyFailed) else event, now)

    wrap(monkeypatch, Member, "handle", handle)


def links_are_kept_after_a_failed_step(monkeypatch):
    omit(monkeypatch, do.DropRing)
    monkeypatch.setattr(Member, "_drop_ring", lambda member: do.DropRing())


def a_source_does_not_restore_what_it_claimed(monkeypatch):
    def on_round(original, member, rnd):
        member.step = rnd.step if rnd.cold and member._me in rnd.sources else member.step
        return original(member, rnd)

    wrap(monkeypatch, Member, "_on_round", on_round)


def a_failed_save_counts_as_complete(monkeypatch):
    def on_release(original, policy, step, writer, release):
        return original(policy, step, writer, replace(release, objected=()))

    wrap(monkeypatch, SavePolicy, "on_release", on_release)


def nobody_saves_at_a_preemption(monkeypatch):
    def plan(original, policy, step, members, statuses, preempted, **options):
        return original(policy, step, members, statuses, (), **options)

    async def save_alone(original, saver, state, patiently=False):
        return await original(saver, state, patiently=True) if patiently else None

    wrap(monkeypatch, SavePolicy, "plan", plan)
    wrap(monkeypatch, Saver, "save_alone", save_alone)


def nobody_gives_way_to_a_cut_link(monkeypatch):
    monkeypatch.setattr(link_faults, "who_gives_way", lambda *_: {})


def nobody_gives_way_to_a_lossy_link(monkeypatch):
    monkeypatch.setattr(link_faults, "repeat_offenders", lambda *_: {})


def whoever_cannot_be_called_gives_way(monkeypatch):
    def who_gives_way(members, unreachable, holders):
        return {peer: [caller] for caller, peers in unreachable.items() for peer in peers}

    monkeypatch.setattr(link_faults, "who_gives_way", who_gives_way)


def a_stop_dies_with_the_workers(monkeypatch):
    async def read_stop(keys):
        return None

    monkeypatch.setattr(JobKeys, "read_stop", read_stop)


def a_cold_job_s_source_keeps_the_stop_to_itself(monkeypatch):
    def on_cards(original, member, event):
        cards = {each: replace(card, stop=None) for each, card in event.cards.items()}
        return original(member, replace(event, cards=cards))

    wrap(monkeypatch, Member, "_on_cards", on_cards)


def an_outvoted_member_stays(monkeypatch):
    def conclude(original, verification, verdict, present, shown):
        return original(verification, replace(verdict, camps=(present,)), present, shown)

    wrap(monkeypatch, Verification, "_conclude", conclude)
    monkeypatch.setattr(Verification, "is_outvoted", False)


def a_replayed_state_is_not_compared(monkeypatch):
    wrap(monkeypatch, Member, "_on_compared", lambda original, x, _: original(x, on.Compared(())))


def an_aborted_step_is_passed_on(monkeypatch):
    wrap(monkeypatch, Member, "_abort", lambda original, *x: (do.PassOn(), *original(*x)))


def a_joiner_asks_to_be_admitted_at_once(monkeypatch):
    monkeypatch.setattr(CatchUp, "_on_survey", lambda *_: ())


def a_joiner_that_cannot_gain_never_gives_up(monkeypatch):
    monkeypatch.setattr(CatchUp, "_give_up", lambda catch_up, _: catch_up.unfollow())


def each_process_of_a_group_goes_by_what_it_saw(monkeypatch):
    monkeypatch.setattr(agreement, "merged", lambda own, *_: own)


def a_process_waits_for_a_mate_that_missed_the_round(monkeypatch):
    monkeypatch.setattr(group_driver, "_LOOK_UP_EVERY", float("inf"))


BUGS = [
    (a_member_commits_although_another_objects, "mixed", 181, "disagree on the step"),
    (a_failed_step_is_not_run_again, "mixed", 867, "disagree on the step"),
    (a_failed_copy_counts_as_one, "mixed", 523, "on the wrong weights"),
    (links_are_kept_after_a_failed_step, "mixed", 93, "on the wrong weights"),
    (a_source_does_not_restore_what_it_claimed, "mixed", 21, "on the wrong weights"),
    (a_failed_save_counts_as_complete, "mixed", 46, "without the final checkpoint"),
    (a_stop_dies_with_the_workers, "mixed", 367, "past the stop"),
    (a_cold_job_s_source_keeps_the_stop_to_itself, "mixed", 190, "past the stop"),
    (an_outvoted_member_stays, "healing", 1, "on the wrong weights"),
    (nobody_saves_at_a_preemption, "preemptions", 0, "a preemption lost a step"),
    (nobody_gives_way_to_a_cut_link, "bad-links", 2, "has failed again and again"),
    (nobody_gives_way_to_a_lossy_link, "bad-links", 6, "has failed again and again"),
    (whoever_cannot_be_called_gives_way, "bad-links", 14, "had to give way"),
    (a_replayed_state_is_not_compared, "background-unfit", 1, "on the wrong weights"),
    (an_aborted_step_is_passed_on, "background-stages", 0, "came for step"),
    (a_joiner_asks_to_be_admitted_at_once, "background-calm", 0, "took a blocking copy"),
    (a_joiner_that_cannot_gain_never_gives_up, "background-unfit", 0, "should fall back once"),
    (each_process_of_a_group_goes_by_what_it_saw, "groups", 20, "parted ways"),
    (a_process_waits_for_a_mate_that_missed_the_round, "groups", 36, "did not come to its end"),
]


@pytest.mark.parametrize(("plant", "kind", "first", "complaint"), BUGS)
def test_the_simulator_catches(monkeypatch, caplog, plant, kind, first, complaint):
    """The search begins at a seed that is known to catch it, which saves a minute."""
    caplog.set_level(logging.ERROR, "coordsvc_client")
    plant(monkeypatch)
    assert any(complaint in str(KINDS[kind](seed).play()) for seed in range(first, first + 1000))
