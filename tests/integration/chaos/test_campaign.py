"""How long `--finish` waits, on a clock that brings one call with each reading."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from coordsvc.chaos import campaign
from coordsvc.chaos.check.verdict import Verdict
from coordsvc.chaos.record.history import OK, Operation


@pytest.mark.parametrize(
    ("job", "finishes"), [("catching up", True), ("classic", True), ("going in circles", False)]
)
async def test_patience_lasts_while_the_job_gets_further(told, monkeypatch, job, finishes):
    view = replace(told.rounds()[1], step=1000)
    release = next(each.release for each in told.operations if each.release)
    told.operations, told.must_finish = [Operation(0, 1, "begin_loop", 0, 0, OK, round=view)], True

    def clock():
        now = len(told.operations)
        if job == "classic":
            call = Operation(0, 1, "setup", now, now, OK, use=(0, "a", None, now), release=release)
        else:
            step = now if job == "catching up" else now % 3
            call = Operation(0, 1, "begin_loop", now, now, OK, round=replace(view, step=step))
        told.operations.append(call)
        told.job_state = "finished" if now > 100 else "running"
        return now

    monkeypatch.setattr(campaign, "_CHECK_INTERVAL", 0)
    rig = SimpleNamespace(history=told, clock=clock, running=[])
    terms = campaign.Terms(0, 0, 1, patience=10, must_finish=True)
    assert await campaign.Campaign(rig, None, iter(()), terms, print)._recovers() == finishes


async def test_a_worker_that_outlives_the_job_is_pointed_out(told):
    told.job_state = "finished"
    rig = SimpleNamespace(history=told, clock=lambda: 9.5, running=[SimpleNamespace(task=1)])
    terms = campaign.Terms(0, 0, 1, patience=0, must_finish=True)
    await campaign.Campaign(rig, None, iter(()), terms, print)._strike()
    said = "warning: task 1 did not exit, though the job had finished"
    assert said in Verdict.of(told).findings()
