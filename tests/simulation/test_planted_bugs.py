"""A checker that cannot fail proves nothing, so each must catch a bug planted for it."""

import logging
from dataclasses import replace

import pytest

from coordsvc.chaos.check.checkers import CHECKERS
from coordsvc.core.barriers import begin_loop, in_round, settling
from coordsvc.core.barriers.groups import GroupedBeginLoop
from coordsvc.core.barriers.settling import Barriers
from coordsvc.core.jobs import calls
from coordsvc.core.jobs.job import Job
from coordsvc.core.jobs.ledger import Ledger
from coordsvc.core.jobs.roster import Roster
from coordsvc.relay.switchboard import Switchboard
from coordsvc_client import Unsynced
from coordsvc_client._barriers import Loop
from coordsvc_client._session.state import Session
from coordsvc_proto.messages import Barrier, Released
from tests.simulation.run import GroupsRun, Run


def wrap(monkeypatch, owner, name, wrapper):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kw: wrapper(original, *args, **kw))


def one_member_misses_the_payloads(monkeypatch):
    def answer(original, ledger, calls, answer, **options):
        calls = list(calls)
        if isinstance(answer, Released) and len(calls) > 1:
            original(ledger, [calls.pop()], replace(answer, payloads={}), **options)
        original(ledger, calls, answer, **options)

    wrap(monkeypatch, Ledger, "answer", answer)


def a_drop_out_is_counted_twice(monkeypatch):
    def on_drop(original, use, task_id):
        original(use, task_id)
        original(use, task_id)

    wrap(monkeypatch, in_round._Use, "on_drop", on_drop)


def a_drop_out_takes_a_bystander_along(monkeypatch):
    def drop_out(original, barriers, client, because):
        original(barriers, client, because)
        if because == "it was lost" and (synced := barriers._context.roster.synced):
            original(barriers, synced[min(synced)], because)

    wrap(monkeypatch, Barriers, "drop_out", drop_out)


def a_task_that_dropped_out_slips_back_in(monkeypatch):
    def arrive(original, barriers, call, request):
        roster, client = barriers._context.roster, call.client
        in_this_round = isinstance(request, Barrier) and request.round == roster.round.number
        if in_this_round and not client.synced and not roster.cold and not barriers.in_round.open:
            client.synced_since = request.round
            roster.synced[client.id] = client
            roster.restore(roster.round)
            roster._dropped.clear()
        original(barriers, call, request)

    wrap(monkeypatch, Barriers, "arrive", arrive)


def a_rollback_is_not_announced(monkeypatch):
    def next_round(original, barrier, joining):
        news = original(barrier, joining)
        cold = news.sole_source is not None
        return replace(news, step=0, rolled_back_from=None) if cold else news

    wrap(monkeypatch, begin_loop.BeginLoopBarrier, "_next_round", next_round)


def a_replaced_incarnation_may_reconnect(monkeypatch):
    def connect(original, job, link, hello):
        known = job.roster.clients.get(hello.task_id)
        if known is not None and hello.job_uid and known.link is not None:
            hello = replace(hello, nonce=known.nonce, attempt=known.attempt + 1)
        original(job, link, hello)

    wrap(monkeypatch, Job, "connect", connect)


def nobody_looks_again_after_a_grace_period(monkeypatch):
    monkeypatch.setattr(Barriers, "on_grace_end", lambda barriers, client: None)


def old_rounds_are_kept(monkeypatch):
    def start_round(original, roster, *args):
        roster._scope.world.__dict__.setdefault("rounds", []).append(roster.round)
        original(roster, *args)

    wrap(monkeypatch, Roster, "start_round", start_round)


def a_relay_drops_what_it_holds_when_a_client_goes(monkeypatch):
    def remove(original, switchboard, line):
        switchboard.take()
        original(switchboard, line)

    wrap(monkeypatch, Switchboard, "remove", remove)


def a_relay_loses_a_detach(monkeypatch):
    monkeypatch.setattr(Switchboard, "_detach", lambda switchboard, slot: None)


def one_of_many_arrivals_is_lost(monkeypatch):
    def take_routine(original, barriers, calls, request):
        return original(barriers, calls[1:] or calls, request)

    wrap(monkeypatch, Barriers, "take_routine", take_routine)


def a_failed_end_keeps_its_report(monkeypatch):
    async def end_round(original, loop, rnd, *args):
        try:
            return await original(loop, rnd, *args)
        except Unsynced:
            loop._round, loop._report = None, rnd.news.step + 1
            raise

    wrap(monkeypatch, Loop, "_end_round", end_round)
    # Otherwise the coordinator would have it ask `start` again, which hides the report.
    monkeypatch.setattr(begin_loop.BeginLoopBarrier, "_is_stale", lambda barrier, request: False)


def an_end_is_not_followed_up_after_a_restart(monkeypatch):
    def follow(original, session, call_id, begin, *args):
        begin.reconnected = False
        original(session, call_id, begin, *args)

    wrap(monkeypatch, Session, "_follow", follow)


def mates_stay_in_the_round(monkeypatch):
    def drop_out(barriers, client, because):
        if client.synced:
            barriers._drop(client, because)

    monkeypatch.setattr(Barriers, "drop_out", drop_out)


def part_of_a_group_is_admitted(monkeypatch):
    monkeypatch.setattr(settling, "GroupedBeginLoop", begin_loop.BeginLoopBarrier)
    mates_stay_in_the_round(monkeypatch)  # Or the core would notice that some are not in it.


def a_notice_is_not_shared(monkeypatch):
    def take_notice(original, job, client, text):
        if "shares" not in text:
            original(job, client, text)

    wrap(monkeypatch, calls, "_take_notice", take_notice)


def a_group_holds_the_step_of_its_first_task(monkeypatch):
    def steps_held(barrier):
        return {first: barrier._requests[first].step or 0 for first in barrier._whole_since}

    monkeypatch.setattr(GroupedBeginLoop, "_steps_held", steps_held)


def a_release_forgets_incomplete_groups(monkeypatch):
    def vacate(original, barrier):
        admitted = original(barrier)
        for call in list(barrier.waits.values()):
            barrier.context.ledger.withdraw(call)
        return admitted

    wrap(monkeypatch, GroupedBeginLoop, "vacate", vacate)


BUGS = {
    "agreement": one_member_misses_the_payloads,
    "no-early-release": a_drop_out_is_counted_twice,
    "rejoin-at-begin": a_task_that_dropped_out_slips_back_in,
    "one-history": a_rollback_is_not_announced,
    "fencing": a_replaced_incarnation_may_reconnect,
    "progress": nobody_looks_again_after_a_grace_period,
    "bounded": old_rounds_are_kept,
}


@pytest.mark.parametrize(
    ("guarantee", "plant"),
    [
        *((name, BUGS[name]) for name in CHECKERS if name not in ("progress", "whole-groups")),
        pytest.param("progress", BUGS["progress"], marks=pytest.mark.slow),
        ("no-early-release", a_drop_out_takes_a_bystander_along),
        ("progress", a_relay_drops_what_it_holds_when_a_client_goes),
        ("progress", one_of_many_arrivals_is_lost),
        ("the program", a_relay_loses_a_detach),
        pytest.param("the program", a_failed_end_keeps_its_report, marks=pytest.mark.slow),
        pytest.param("progress", an_end_is_not_followed_up_after_a_restart, marks=pytest.mark.slow),
    ],
)
def test_the_checker_catches_its_bug(guarantee, plant, monkeypatch, caplog):
    caplog.set_level(logging.ERROR, "coordsvc_client")
    with monkeypatch.context() as patches:
        plant(patches)
        caught = next((seed for seed in range(1000) if guarantee in Run(seed).play()), None)
    assert caught is not None
    assert Run(caught).play() == {}


@pytest.mark.parametrize(
    ("guarantee", "plant", "sign"),
    [
        ("whole-groups", mates_stay_in_the_round, "was released with part of a group"),
        ("whole-groups", part_of_a_group_is_admitted, "its joined lack"),
        ("whole-groups", a_notice_is_not_shared, "its preempted lack"),
        ("whole-groups", a_group_holds_the_step_of_its_first_task, "is a source for step"),
        ("rejoin-at-begin", mates_stay_in_the_round, "had dropped out"),
        ("no-early-release", a_drop_out_takes_a_bystander_along, "had no cause"),
        ("progress", a_release_forgets_incomplete_groups, "never ended"),
    ],
)
def test_the_checker_catches_its_bug_in_groups(guarantee, plant, sign, monkeypatch, caplog):
    def catches(seed):
        return any(sign in each for each in GroupsRun(seed).play().get(guarantee, ()))

    caplog.set_level(logging.ERROR, "coordsvc_client")
    with monkeypatch.context() as patches:
        plant(patches)
        caught = next(filter(catches, range(1000)), None)
    assert caught is not None
    assert GroupsRun(caught).play() == {}
