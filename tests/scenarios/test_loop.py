"""`client.loop` and `with rnd:`."""

import pytest

from coordsvc_client import BarrierTimeout, JobFinished, Unsynced
from tests.scenarios.story import JOIN_TIMEOUT, raised


def test_it_yields_each_step_once_and_a_retried_one_again(story):
    (a,) = story.connected(1)
    loop, seen = a.loop(steps=5, start=2), []
    while rnd := a.next(loop).result:
        seen.append((rnd.number, rnd.step))
        if rnd.number == 2:
            rnd.retry()
    assert seen == [(1, 2), (2, 3), (3, 3), (4, 4)]
    assert a.next(loop).result is None


@pytest.mark.parametrize("start", [7, lambda: 7])
def test_everyone_is_cut_off_in_mid_step_and_the_step_is_repeated(story, start):
    a, b = story.connected(2)
    loops = {a: a.loop(start=start), b: b.loop(start=start)}
    rounds = {task: task.next(loop) for task, loop in loops.items()}
    for task in loops:
        task.lose()
    for task in loops:
        task.reconnect()
        with rounds[task].result:
            raise raised(task.barrier("end_loop"), Unsynced)
    again = [task.next(loop) for task, loop in loops.items()]
    assert [each.result.step for each in again] == [7, 7]


def test_start_is_asked_first_and_after_a_broken_round_and_at_no_other_time(story):
    a, b = story.running(2)
    asked = []
    loop = b.loop(start=lambda: asked.append(True) or 1)
    for breaks, times_asked in [(False, 1), (True, 1), (False, 2), (False, 2)]:
        waiting = b.next(loop)
        a.begin_loop()
        assert not waiting.pending
        assert len(asked) == times_asked
        if breaks:
            b.drop_out()


def test_a_joiner_given_a_number_does_not_claim_the_state_of_a_round_it_lost(story):
    a, b = story.running(2, step=50)
    b = story.restart(b)
    loop = b.loop(start=3)
    b.next(loop)
    a.begin_loop()
    a.kill()
    b.drop_out()
    alone = b.next(loop)
    story.wait(JOIN_TIMEOUT + 1)
    assert (alone.result.step, alone.result.rolled_back_from) == (3, 51)


def test_a_waiting_joiner_resumes_from_the_save_of_the_last_synced_task(story):
    a, b = story.running(2, step=20)
    saved = [10]
    b = story.restart(b)
    joining = b.next(b.loop(start=lambda: saved[0]))
    saved[0] = 21
    a.notify_preemption()
    a.leave()
    story.wait(JOIN_TIMEOUT)
    assert (joining.result.step, joining.result.rolled_back_from) == (21, None)


def join_at_the_release_that_ends_the_loop(story):
    a, b = story.connected(2)
    loop = a.loop(steps=1)
    a.next(loop)
    b.begin_loop()
    b = story.restart(b)
    joining = b.next(b.loop(steps=1))
    assert a.next(loop).result is None
    assert joining.pending
    return a, joining


def test_the_loop_ends_only_for_the_sources_and_later_barriers_are_theirs(story):
    a, joining = join_at_the_release_that_ends_the_loop(story)
    assert story.log[-1].endswith("because it withdrew from the round")
    release = a.barrier("export").result
    assert (release.members, release.ok) == ((0,), True)
    a.leave()
    raised(joining, JobFinished)


def test_a_task_joins_at_the_release_that_ends_the_loop_and_the_sources_die(story):
    a, joining = join_at_the_release_that_ends_the_loop(story)
    a.kill()
    story.wait(JOIN_TIMEOUT + 1)
    assert (joining.result.step, joining.result.rolled_back_from) == (0, 1)


def test_with_rnd_absorbs_only_its_own_unsynced(story):
    a, b = story.running(2)
    old_round = a.round
    story.next_round(a, b)
    a.drop_out()
    b.drop_out()
    ours = raised(a.barrier("sync"), Unsynced)
    with a.round:
        raise ours
    with a.round:
        raise ExceptionGroup("tasks", [ExceptionGroup("inner", [ours])])
    others = [
        raised(a.do(old_round.side_barrier("upload")), Unsynced),
        raised(b.barrier("sync"), Unsynced),
        Unsynced("made by the program"),
        BarrierTimeout(),
    ]
    for other in others:
        with pytest.raises(type(other)), a.round:
            raise other
        with pytest.raises(ExceptionGroup) as caught, a.round:
            raise ExceptionGroup("tasks", [ours, other])
        assert caught.value.exceptions == (other,)
