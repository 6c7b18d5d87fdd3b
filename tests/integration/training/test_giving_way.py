"""Jobs whose workers reach the coordinator, and not all of each other."""

import asyncio

import numpy as np
import pytest

from coordsvc_client import CoordinationError
from coordsvc_client.jax import StepAborted
from coordsvc_client.jax._lockstep import joining
from tests.integration.training.team import ZERO, count_shards, counted, task_of, until
from tests.support.harness import NEVER


@pytest.mark.parametrize(
    "is_cut",
    [lambda a, b: b == 2, lambda a, b: a == 2, lambda a, b: {a, b} == {1, 2}],
    ids=["it cannot be called", "it cannot call", "one link"],
)
async def test_one_member_gives_way_and_rejoins_once_its_links_work(team, network, is_cut):
    job, members = team(4), {}

    async def step_fn(state, step):
        members[step.index] = step.members
        if step.rank == 0 and step.index == 1 and network.refuses is not is_cut:
            network.refuses = is_cut
            raise StepAborted("to have the ring made again")
        if step.rank == 0 and step.index == 3:
            tries = network.fired.total()
            await until(lambda: network.fired.total() > tries)
            network.refuses = lambda *_: False
            await job.until_waiting(2)
        return await count_shards(state, step)

    assert await job.run(ZERO, step_fn, 5, step_timeout=NEVER, max_retries=2) == [counted(5)] * 4
    assert list(members.values()) == [(0, 1, 2, 3), *[(0, 1, 3)] * 3, (0, 1, 2, 3)]


async def test_a_cold_job_goes_on_without_a_source_that_nobody_can_call(team, network):
    job = team(3)
    network.refuses = lambda caller, callee: callee == 0

    async def step_fn(state, step):
        assert step.members == (1, 2)
        await until(source.done)
        return await count_shards(state, step)

    source, *others = job.start_all(ZERO, step_fn, 2, max_retries=2)
    with pytest.raises(CoordinationError, match=r"cannot connect to task 0 at .* data_host"):
        await source
    assert await asyncio.gather(*others) == [counted(2)] * 2


async def test_a_link_that_connects_and_then_breaks_costs_one_of_its_ends(team, network):
    job, members = team(4), {}

    async def step_fn(state, step):
        if (task_of(step), step.index) == (1, 1):
            network.resets = lambda *ends: ends == (1, 2)
        await step.sum(np.ones(100_000))
        total = await count_shards(state, step)
        members[step.index] = step.members
        return total

    workers = job.start_all(ZERO, step_fn, 2, step_timeout=NEVER)
    finals = await asyncio.gather(*workers, return_exceptions=True)
    assert members in [{0: (0, 1, 2, 3), 1: rest} for rest in ((0, 1, 3), (0, 2, 3))]
    assert [finals[each] for each in members[1]] == [counted(2)] * 3
    assert network.fired[1, 2] >= 2, "the first loss is only a retry"


@pytest.mark.slow
async def test_a_member_that_the_job_needs_outlasts_a_link_that_breaks_for_a_while(
    team, network, caplog, monkeypatch
):
    job = team(3, min_tasks=3)
    monkeypatch.setattr(joining, "_LONGEST_ABSENCE", 0.05)
    monkeypatch.setattr(joining, "_LONGEST_PAUSE", 0.05)

    async def step_fn(state, step):
        if (task_of(step), step.index) == (1, 1):
            broken = caplog.text.count("gives way") < 12
            network.resets = lambda *ends: broken and ends == (1, 2)
        await step.sum(np.ones(100_000))
        return await count_shards(state, step)

    assert await job.run(ZERO, step_fn, 2, max_retries=99) == [counted(2)] * 3
    assert caplog.text.count("gives way") >= 12


@pytest.mark.slow
async def test_a_slow_member_is_not_taken_for_a_bad_link(team, caplog):
    job, overruns = team(2), []

    async def step_fn(state, step):
        if (task_of(step), step.index) == (1, 1) and len(overruns) < 2:
            await job.until_waiting(0, "end_loop")
            overruns.append(step.members)
        return await count_shards(state, step)

    # The vote waits `step_timeout` more for the slow one, which comes at once.
    assert await job.run(ZERO, step_fn, 2, step_timeout=2) == [counted(2)] * 2
    assert overruns == [(0, 1)] * 2
    assert "gives way" not in caplog.text


@pytest.mark.slow
async def test_a_joiner_that_cannot_be_called_fails_and_the_job_goes_on(team, network):
    job = team(2, max_tasks=3)
    network.refuses = lambda caller, callee: callee == 2

    async def step_fn(state, step):
        while step.rank == 0 and not joiner.done():
            if (task := (await job.status()).tasks.get(2)) and task.waiting_at:
                raise StepAborted("to let it in")
        return await count_shards(state, step)

    members, joiner = job.start_all(ZERO, step_fn, 1), job.start(2, ZERO, step_fn, 1)
    with pytest.raises(CoordinationError, match=r"cannot connect to task 2 at .* data_host"):
        await joiner
    assert await asyncio.gather(*members) == [counted(1)] * 2


async def test_one_refused_call_between_members_costs_one_retry_and_no_timeout(team, network):
    job, refusals = team(3), []
    network.refuses = lambda caller, callee: refusals == ["armed"] and not refusals.append(callee)

    async def step_fn(state, step):
        if (step.rank, step.index) == (0, 1) and not refusals:
            refusals.append("armed")
            raise StepAborted("to have the ring made again")
        return await count_shards(state, step)

    assert await job.run(ZERO, step_fn, 2, step_timeout=NEVER) == [counted(2)] * 3
    assert (len(refusals), (await job.status()).round) == (2, 5)
