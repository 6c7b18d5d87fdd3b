"""`rnd.end`: a round's last barrier and the next begin_loop, in one request."""

from asyncio import CancelledError
from dataclasses import replace

import pytest

from coordsvc.chaos.report.spans import spans
from coordsvc_client import (
    BarrierMismatch,
    BarrierTimeout,
    InvalidRequest,
    JobFinished,
    Preempted,
    Unsynced,
)
from coordsvc_proto import messages as m
from tests.scenarios.story import GRACE, JOIN_TIMEOUT, raised

STARTS = pytest.mark.parametrize("start", [7, lambda: 7], ids=["number", "function"])


def looping(story, count, sizes=None, **options):
    """Tasks in the first round of their loops."""
    tasks = story.connected(count, **(sizes or {}))
    for task in tasks:
        task.rounds = task.loop(**options)
    go_on(*tasks)
    return tasks


def go_on(*tasks):
    """Each loop's next iteration. Returns the first one's round."""
    for task, call in [(task, task.next(task.rounds)) for task in tasks]:
        task.round = call.result
    return tasks[0].round


def end(task, *name, **options):
    return task.do(task.round.end(*name, **options))


def places(story):
    return [task.waiting_at for task in story.status().tasks.values()]


def requests(story, monkeypatch, *, revision=m.REVISION):
    """What reaches the coordinator from now on. One of revision 3 reads only what it knows."""
    seen, over_the_wire = [], story.over_the_wire

    def carry(frame):
        body = over_the_wire(frame)
        if isinstance(body, m.Welcome):
            return replace(body, revision=revision)
        if isinstance(body, m.Call):
            seen.append(type(body.request))
            if revision < 4 and isinstance(body.request, m.Barrier):
                return replace(body, request=replace(body.request, begin_loop=None))
        return body

    monkeypatch.setattr(story, "over_the_wire", carry)
    return seen


def test_a_round_is_one_request_from_each_task_and_one_write(story, monkeypatch):
    a, b = looping(story, 2)
    sent, writes = requests(story, monkeypatch), story.writes
    first = end(a, payload=b"a")
    assert places(story) == ["end_loop", None]
    assert end(b).result == first.result
    assert (first.result.members, first.result.payloads) == ((0, 1), {0: b"a"})
    assert (story.status().round, story.status().step) == (2, 1)
    assert (go_on(a, b).number, a.round.step) == (2, 1)
    assert (sent, story.writes - writes) == ([m.Barrier] * 2, 1)


def test_against_an_older_coordinator_the_client_makes_the_second_call(story, monkeypatch):
    sent = requests(story, monkeypatch, revision=3)
    a, b = looping(story, 2)
    sent.clear()
    end(a, retry_unless_ok=True)
    end(b, retry_unless_ok=True, ok=False)
    assert sent == [m.Barrier] * 2 + [m.BeginLoop] * 2
    assert (go_on(a, b).number, a.round.step) == (2, 0)


def test_an_older_coordinator_takes_over_during_the_wait(story, monkeypatch):
    a, b = looping(story, 2)
    end(a)
    requests(story, monkeypatch, revision=3)
    story.restart_coordinator()
    story.wait(GRACE)
    end(b)
    assert go_on(a, b).step == 1


@pytest.mark.parametrize(
    ("retry", "retry_unless_ok", "trouble", "step"),
    [
        (False, False, None, 6),
        (False, False, "objection", 6),
        (False, True, None, 6),
        (False, True, "objection", 5),
        (False, True, "departure", 5),
        (True, False, None, 5),
        (True, True, None, 5),
    ],
)
def test_the_step_that_it_reports(story, retry, retry_unless_ok, trouble, step):
    a, b, c = looping(story, 3, start=5)
    staying = [a, b] if trouble == "departure" else [a, b, c]
    if trouble == "departure":
        c.drop_out()
    for task in staying:
        if retry:
            task.round.retry()
        end(task, ok=task is a or trouble != "objection", retry_unless_ok=retry_unless_ok)
    assert story.status().step == go_on(*staying).step == step
    assert story.history.operations[-1].step == step


def test_the_forms_mix_and_the_release_does_not_wait_for_begin_loop(story):
    a, b = looping(story, 2)
    ending = end(a, "vote", retry_unless_ok=True)
    assert b.barrier("vote", ok=False).result == ending.result
    assert places(story) == ["begin_loop", None]
    b.round.retry()
    assert (go_on(a, b).number, a.round.step) == (2, 0)


def test_a_waiting_joiner_is_admitted_by_the_same_event(story):
    a, b = looping(story, 2)
    b = story.restart(b)
    joining = b.begin_loop()
    assert end(a).result.departed == (1,)
    assert (joining.result.step, joining.result.sources) == (1, (0,))


def test_the_errors_of_its_begin_loop_come_from_the_loop(story):
    a, b = looping(story, 2, timeout=5)
    end(a)
    b.barrier("end_loop")
    story.wait(5)
    assert raised(a.next(a.rounds), BarrierTimeout).missing == (1,)
    assert go_on(a, b).step == 1
    a.round.retry()
    assert [call.result.ok for call in (end(a), end(b))] == [True, True]
    for task in (a, b):
        raised(task.next(task.rounds), BarrierMismatch, "disagree on the step")


def test_what_may_not_follow_it(story):
    (a,) = looping(story, 1)
    end(a)
    raised(a.barrier("late"), InvalidRequest, "after rnd.end()")
    raised(end(a), InvalidRequest, "after rnd.end()")
    with pytest.raises(InvalidRequest, match=r"rnd.retry\(\) comes after rnd.end\(\)"):
        a.round.retry()
    old = a.round
    assert go_on(a).step == 1
    raised(a.do(old.end()), InvalidRequest, "not the current round of a client.loop")
    raised(end(a, "begin_loop"), InvalidRequest, "reserved")
    raised(end(a, payload="text"), InvalidRequest, "must be bytes")
    old = a.round
    story.next_round(a)
    raised(a.do(old.end()), InvalidRequest, "not the current round of a client.loop")
    raised(end(a), InvalidRequest, "use client.barrier and client.begin_loop")


def test_side_barriers_watches_and_keys_may_follow_it(story):
    a, b = looping(story, 2)
    end(a)
    end(b)
    watch = a.do(a.round.wait_departure())
    uploads = [task.do(task.round.side_barrier("upload")) for task in (a, b)]
    assert [each.result.members for each in uploads] == [(0, 1)] * 2
    assert a.kv.increment("n").result == 1
    b.kill()
    story.wait(GRACE)
    assert watch.result == (1,)
    assert go_on(a).members == (0, 1)


def test_after_a_timeout_it_waits_nowhere_and_may_be_called_again(story):
    a, b = looping(story, 2)
    first = end(a, timeout=5)
    story.wait(5)
    raised(first, BarrierTimeout)
    assert places(story) == [None, None]
    raised(end(b), BarrierTimeout)
    assert [call.result.ok for call in (end(a), end(b))] == [True, True]
    assert go_on(a, b).step == 1


@pytest.mark.parametrize("begun", [True, False])
@pytest.mark.parametrize("outage", ["cut", "restart"])
def test_a_release_that_is_lost_on_its_way_comes_again(story, outage, begun):
    a, b = looping(story, 2)
    ending = end(a)
    a.stream.loses_replies = True
    end(b) if begun else b.barrier("end_loop")
    assert ending.pending
    story.restart_coordinator() if outage == "restart" else a.cut()
    story.wait(GRACE)
    assert ending.result.ok
    assert places(story) == [None if begun else "begin_loop", None]
    assert (go_on(a, b).number, a.round.joined, a.round.departed) == (2, (), ())


def test_its_begin_loop_outlasts_a_restart_of_the_coordinator(story):
    a, b = looping(story, 2)
    end(a)
    b.barrier("end_loop")
    story.restart_coordinator()
    story.wait(GRACE)
    assert places(story) == ["begin_loop", None]
    assert go_on(b, a).step == 1


def test_the_round_may_be_heard_of_before_the_release(story):
    a, b = looping(story, 2)
    ending = end(a)
    a.stream.loses_replies = True
    b.barrier("end_loop")
    a.disconnect()
    assert b.next(b.rounds).pending
    a.reconnect()  # Its Hello ends the grace period that held begin_loop.
    assert ending.result.ok
    assert go_on(a).number == 2


@STARTS
@pytest.mark.parametrize("begun", [True, False])
def test_a_task_that_is_lost_before_it_hears_does_not_report_the_next_step(story, start, begun):
    a, b = looping(story, 2, start=start)
    ending = end(a)
    a.stream.loses_replies = True
    end(b) if begun else b.barrier("end_loop")
    b.kill()
    a.lose()
    a.reconnect()
    raised(ending, Unsynced)
    assert places(story) == [None, None]
    alone = a.next(a.rounds)
    story.wait(JOIN_TIMEOUT + 1)
    assert (alone.result.step, alone.result.rolled_back_from) == (7, 8 if begun else None)


def test_the_others_go_on_with_a_task_that_was_lost_before_it_heard(story):
    a, b = looping(story, 2)
    ending = end(a)
    a.stream.loses_replies = True
    end(b)
    assert go_on(b).members == (0, 1)
    a.lose()
    a.reconnect()
    raised(ending, Unsynced)
    a.drop_out()
    joining = a.next(a.rounds)
    assert end(b).result.departed == (0,)
    assert (joining.result.step, joining.result.sources) == (2, (1,))


def test_a_task_that_is_excluded_before_it_hears_still_gets_the_release(story):
    a, b = looping(story, 2)
    ending = end(a)
    a.stream.loses_replies = True
    b.barrier("end_loop")
    story.exclude(a)
    a.cut()
    story.wait()
    assert ending.result.ok
    assert (go_on(a, b).step, a.round.joined) == (1, (0,))


@STARTS
@pytest.mark.parametrize("released", [True, False])
@pytest.mark.parametrize("cut", [True, False])
def test_cancelling_it_withdraws_its_begin_loop_and_its_report(story, start, released, cut):
    a, b = looping(story, 2, start=start)
    ending = end(a)
    a.stream.loses_replies = True
    if released:
        b.barrier("end_loop")
    if cut:
        a.disconnect()
    a.cancel(ending)
    raised(ending, CancelledError)
    if not cut:
        assert places(story) == [None, None]
        a.disconnect()
    a.reconnect()
    assert (story.status().tasks[0].state, places(story)) == ("unsynced", [None, None])
    assert not a.session._pending
    b.kill()
    alone = a.next(a.rounds)
    story.wait(JOIN_TIMEOUT + 2)
    assert alone.result.step == 7


def test_cancelling_the_wait_for_the_next_round_drops_the_task_out(story):
    a, b = looping(story, 2)
    end(a)
    b.barrier("end_loop")
    a.cancel(a.next(a.rounds))
    assert (story.status().tasks[0].state, places(story)) == ("unsynced", [None, None])
    assert (go_on(a, b).step, a.round.joined) == (1, (0,))


@pytest.mark.parametrize("begun", [True, False])
def test_dropping_out_after_it_withdraws_its_begin_loop(story, begun):
    asked = []
    a, b = looping(story, 2, start=lambda: asked.append(True) or 0)
    end(a)
    end(b) if begun else b.barrier("end_loop")
    a.drop_out()
    assert (story.status().tasks[0].state, places(story)) == ("unsynced", [None, None])
    assert go_on(b).members == ((0, 1) if begun else (1,))
    joining = a.next(a.rounds)
    end(b)
    assert (joining.result.step, joining.result.joined, len(asked)) == (2, (0,), 3)


def test_with_a_number_for_start_its_report_is_the_one_that_is_repeated(story):
    (a,) = looping(story, 1, start=7)
    end(a)
    a.drop_out()
    assert (go_on(a).step, a.round.rolled_back_from) == (8, None)


def test_start_is_asked_again_if_the_job_goes_cold_before_the_next_round(story):
    saved = [7]
    a, b = looping(story, 2, start=lambda: saved[0])
    end(a)
    b.barrier("end_loop")
    story.exclude(a)
    saved[0] = 5
    b.kill()
    story.wait(GRACE)
    alone = a.next(a.rounds)
    story.wait(JOIN_TIMEOUT)
    assert alone.result.step == 5


def test_a_notice_is_listed_by_one_end_and_takes_effect_at_the_next(story):
    a, b = looping(story, 2)
    a.notify_preemption()
    end(a)
    end(b)
    assert go_on(a, b).preempted == (0,)
    assert [call.result.ok for call in (end(a), end(b))] == [True, True]
    assert (go_on(b).members, b.round.departed) == ((1,), (0,))
    raised(a.next(a.rounds), Preempted)


def test_in_the_last_step_it_ends_the_loop(story):
    a, b = looping(story, 2, steps=1)
    end(a)
    end(b)
    assert go_on(a, b) is None
    assert [call.result.ok for call in (a.barrier("export"), b.barrier("export"))] == [True, True]
    a.leave()
    b.leave()
    assert story.status().state == "finished"


def test_a_joiner_does_not_train_alone_when_the_members_break_out_and_leave(story):
    a, b, c = looping(story, 3)
    c = story.restart(c)
    c.rounds = c.loop()
    joining = c.next(c.rounds)
    end(a)
    end(b)
    c.round = joining.result
    ending = end(c)
    a.leave()
    assert ending.pending
    b.leave()
    raised(ending, Unsynced, "sources were done")
    raised(c.next(c.rounds), JobFinished)


@pytest.mark.parametrize("begun", [True, False])
def test_a_member_that_breaks_out_and_leaves_takes_no_other_with_it(story, begun):
    a, b = looping(story, 2)
    end(a)
    end(b) if begun else b.barrier("end_loop")
    a.leave()
    assert (go_on(b).step, b.round.joined) == (1, ())
    assert end(b).result.members == (1,)


@pytest.mark.parametrize(("step", "stays"), [(None, True), (1, True), (0, False)])
def test_after_a_break_the_next_begin_loop_takes_it_over_unless_its_step_differs(
    story, step, stays
):
    (a,) = looping(story, 1)
    end(a)
    rnd = story.next_round(a, step=step)
    assert (rnd.step, rnd.just_joined) == (1 if stays else 0, not stays)
    assert a.barrier("sync").result.ok


def test_the_history_has_two_barriers_and_draws_the_time_between_them_as_work(story):
    a, b = looping(story, 2)
    end(a)
    story.wait(1)
    b.barrier("end_loop")
    story.wait(2)
    waiting = a.next(a.rounds)
    story.wait(4)
    assert go_on(b).number == waiting.result.number
    ours = [each for each in story.history.operations if each.task == 0]
    assert [(each.name, each.outcome) for each in ours[-2:]] == [
        ("end_loop", "ok"),
        ("begin_loop", "ok"),
    ]
    drawn = [(each.state, each.end - each.start) for each in spans(story.history, 7)[0]]
    assert drawn == [("waiting", 1), ("computing", 2), ("waiting", 4)]
