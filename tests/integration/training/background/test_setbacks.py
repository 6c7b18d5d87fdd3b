"""Background joins that go wrong: the source or the job goes away, or the joiner is unfit."""

import asyncio

import numpy as np
import pytest

from coordsvc.cli.status_text import describe_job
from coordsvc_client import JobFinished, Preempted
from coordsvc_client.jax._lockstep import catch_up
from coordsvc_client.jax._mesh import records
from tests.integration.training.background.support import Running
from tests.integration.training.team import count_shards, counted

FALLS_BACK = "task 1 falls back on a blocking copy"


class Held:
    """Holds a joiner in its first replay."""

    def __init__(self, run, task_id):
        self._run, self._task_id = run, task_id
        self._go = asyncio.Event()
        self.release, run.before = self._go.set, self._before

    async def start(self):
        """Returns the member that it follows."""
        self._run.start(self._task_id)
        await self._run.until(lambda: self._run.replays(self._task_id))
        return self._run.replays(self._task_id)[0].task

    async def _before(self, worker, step):
        if worker == self._task_id and step.replaying:
            await self._go.wait()


@pytest.mark.parametrize("fault", ["dies", "is preempted"])
async def test_a_joiner_whose_source_goes_moves_to_another(team, fault, blocking_copies):
    run = Running(team(2, max_tasks=3))
    await run.begin(0, 1)
    source = await (held := Held(run, 2)).start()
    if fault == "dies":
        await run.kill(source)
    else:
        run.job.clients[source].notify_preemption()
        with pytest.raises(Preempted):
            await run.workers.pop(source)
    held.release()
    await run.admitted(2)
    assert await run.finish() == [counted(run.steps)] * 2
    assert run.replays(2)[-1].task == 1 - source
    assert blocking_copies == []


async def test_several_join_at_once(team, blocking_copies):
    run = Running(team(1, max_tasks=4))
    await run.begin(0)
    run.start(1, 2, 3)
    await run.admitted(1, 2, 3)
    assert await run.finish() == [counted(run.steps)] * 4
    assert blocking_copies == []


async def test_a_member_that_is_left_out_rejoins_in_the_background(team, blocking_copies):
    run = Running(team(2))
    await run.begin(0, 1)
    await run.job.clients[1].drop_out()
    await run.until(lambda: run.replays(1))
    await run.admitted(1)
    assert await run.finish() == [counted(run.steps)] * 2
    assert blocking_copies == []


async def test_a_job_that_goes_cold_goes_on_from_what_the_joiner_has(team, log):
    run = Running(team(1, max_tasks=2))
    await run.begin(0)
    await (held := Held(run, 1)).start()
    await run.steps_pass(5)
    await run.kill(0)
    held.release()
    await run.job.until_waiting(1)
    caught_up_to = run.replays(1)[-1].index + 1
    since = len(run.calls)
    run.start(0)
    await run.admitted(0, 1)
    assert await run.finish() == [counted(run.steps)] * 2
    assert run.calls[since].index == caught_up_to
    assert "it could be compared with no other" in log.text


async def test_a_job_that_ends_meanwhile_does_not_wait(team):
    run = Running(team(1, max_tasks=2))
    await run.begin(0)
    await (held := Held(run, 1)).start()
    joiner = run.workers.pop(1)
    assert await run.finish() == [counted(run.steps)]
    held.release()
    with pytest.raises(JobFinished):
        await joiner
    assert run.replays(1)[-1].index < run.step, "nobody replays the last step"


async def test_a_joiner_with_a_preemption_notice_leaves_without_joining(team):
    run = Running(team(1, max_tasks=2))
    await run.begin(0)
    await (held := Held(run, 1)).start()
    await run.steps_pass(5)
    run.job.clients[1].notify_preemption()
    held.release()
    with pytest.raises(Preempted):
        await run.workers.pop(1)
    assert await run.finish() == [counted(run.steps)]
    assert len(run.replays(1)) == 1
    assert {each.members for each in run.calls} == {(0,)}


async def test_a_job_that_lacks_its_quorum_takes_a_joiner_at_once(team, blocking_copies):
    run = Running(team(2, min_tasks=2))
    await run.begin(0, 1)
    await run.kill(1)
    run.start(1)
    await run.admitted(1)
    assert await run.finish() == [counted(run.steps)] * 2
    assert (blocking_copies, run.replays(1)) == ([1], [])


async def test_a_joiner_that_cannot_gain_falls_back(team, blocking_copies, log, monkeypatch):
    monkeypatch.setattr(catch_up, "_STRETCH_SECONDS", 0)
    run = Running(team(1, max_tasks=2))
    await run.begin(0)

    async def slowly(worker, step):
        if step.replaying:
            await run.steps_pass(3)

    run.before = slowly
    run.start(1)
    await run.admitted(1)
    assert await run.finish() == [counted(run.steps)] * 2
    assert blocking_copies == [1]
    assert FALLS_BACK in log.text
    assert "steps behind and does not gain" in log.text


async def test_a_long_compilation_costs_only_a_second_copy(team, blocking_copies, log, monkeypatch):
    monkeypatch.setattr(records, "_LEAST_BACKLOG_BYTES", 30_000)
    run = Running(team(1, max_tasks=2))
    await run.begin(0)
    await (held := Held(run, 1)).start()
    await run.steps_pass(40)
    held.release()
    await run.admitted(1)
    assert await run.finish() == [counted(run.steps)] * 2
    first, *later = (each.index for each in run.replays(1))
    assert later[-1] - first > len(later) + 30, "it skipped the steps that it had no room for"
    assert (blocking_copies, log.text) == ([], "")


@pytest.mark.parametrize("verify_every", [None, 100])
async def test_a_state_that_differs_is_copied_afresh(team, verify_every, blocking_copies, log):
    async def step_fn(state, step):
        return state | {"wrong": await count_shards(state["wrong"], step) + step.replaying}

    state = {"right": np.int64(7), "wrong": np.int64(0)}
    run = Running(team(1, max_tasks=2), step_fn, lambda: state, verify_every=verify_every)
    await run.begin(0)
    run.start(1)
    await run.admitted(1)
    assert await run.finish() == [{"right": 7, "wrong": counted(run.steps)}] * 2
    assert blocking_copies == [1]
    [said] = log.messages
    assert said.startswith(FALLS_BACK)
    assert "the state of task 1 differs from that of task 0, in the leaf 'wrong'" in said


@pytest.mark.parametrize(
    ("sums", "complaint"),
    [
        ((), "it made 1 fewer sums than task 0"),
        ((1.0,), "it summed float32[] where task 0 summed something else"),
        ((1, 1), "where task 0 had finished its step"),
    ],
)
async def test_a_replay_that_sums_otherwise_falls_back(team, sums, complaint, blocking_copies, log):
    async def step_fn(state, step):
        for each in sums if step.replaying else (1,):
            await step.sum(each)
        await step.commit()
        return state + 1

    run = Running(team(1, max_tasks=2), step_fn)
    await run.begin(0)
    run.start(1)
    await run.admitted(1)
    assert await run.finish() == [run.steps] * 2
    assert blocking_copies == [1]
    assert FALLS_BACK in log.text
    assert complaint in log.text


async def test_an_error_in_a_replay_is_the_joiner_s_alone(team):
    async def step_fn(state, step):
        return await count_shards(state, step) + 0 // (not step.replaying)

    run = Running(team(1, max_tasks=2), step_fn)
    await run.begin(0)
    run.start(1)
    with pytest.raises(ZeroDivisionError):
        await run.workers.pop(1)
    assert await run.finish() == [counted(run.steps)]
    assert [x.index for x in run.calls if not x.replaying] == list(range(run.steps))


async def test_a_joiner_that_can_follow_nobody_compiles_before_it_falls_back(
    team, network, blocking_copies, log, monkeypatch
):
    monkeypatch.setattr(catch_up, "_PAUSE", 0.01)
    run = Running(team(1, max_tasks=2))
    await run.begin(0)
    network.refuses = lambda caller, callee: caller == 1 and not run.replays(1)
    run.start(1)
    await run.admitted(1)
    assert await run.finish() == [counted(run.steps)] * 2
    assert [(x.index, x.shards) for x in run.replays(1)] == [(0, range(1))], "its state's own step"
    assert (network.fired[1, 0], blocking_copies) == (4, [1])
    assert "it has failed 4 times to catch up" in log.text


async def test_status_shows_how_far_behind_it_is(team):
    run = Running(team(1, max_tasks=2))
    await run.begin(0)
    await (held := Held(run, 1)).start()
    await run.steps_pass(5)

    async def shown():
        return (await run.job.status()).tasks[1].joining == "catching up"

    await run.until(shown)
    job = await run.job.status()
    task, behind = job.tasks[1], job.step - run.replays(1)[0].index
    assert (task.state, task.steps_behind, task.metrics) == ("unsynced", behind, {})
    assert f"unsynced, catching up, {behind} steps behind" in describe_job(job)
    held.release()
    await run.admitted(1)
    task = (await run.job.status()).tasks[1]
    assert (task.state, task.joining, task.steps_behind) == ("synced", None, None)
    await run.finish()
