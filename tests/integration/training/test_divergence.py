"""Workers that differ do not do so in silence."""

import asyncio
from pathlib import Path

import jax
import numpy as np
import pytest

from coordsvc_client import Client, CoordinationError, InvalidRequest, JobFailed, JobFinished
from coordsvc_client.jax import Checkpoints
from coordsvc_client.jax._lockstep.ballots import StateReport
from coordsvc_client.jax._lockstep.divergence import Verdict
from tests.integration.training.team import ZERO, count_shards, counted, task_of

FIRST = {"bias": ZERO, "weights": ZERO}


def drifting(wrong, *, commits=False, stop_at=None):
    """`wrong` holds the tasks and steps at which the weights go wrong, once each."""

    async def step_fn(state, step):
        weights = await count_shards(state["weights"], step)
        if (here := (task_of(step), step.index)) in wrong:
            wrong.remove(here)
            weights += 1
        if (task_of(step), step.index) == (1, stop_at):
            step.stop()
        if commits:
            await step.commit()
        return {"bias": state["bias"], "weights": weights}

    return step_fn


def ends(results):
    return [each["weights"] if isinstance(each, dict) else type(each) for each in results]


async def outcomes(workers):
    return await asyncio.gather(*workers, return_exceptions=True)


def warned(caplog, text):
    return sorted({line.partition(". ")[0] for line in caplog.messages if text in line})


@pytest.mark.parametrize(
    ("wrong_at", "verify_every", "told_after"),
    [(0, 100, [0, 5]), (1, 2, [1, 3, 5]), (2, 100, [5]), (0, None, [])],
)
@pytest.mark.parametrize("how", [{}, {"commits": True}, {"stop_at": 5}], ids=str)
async def test_a_difference_is_logged_with_the_tasks_and_the_leaves(
    team, caplog, wrong_at, verify_every, told_after, how
):
    step_fn, steps = drifting({(0, wrong_at)}, **how), None if "stop_at" in how else 6
    finals = await team(3).run(FIRST, step_fn, steps, verify_every=verify_every)
    assert ends(finals)[0] != ends(finals)[1] == counted(6)
    assert warned(caplog, "differs") == [
        f"after step {step}, the state of task 0 differs from that of tasks 1, 2, in the leaf "
        "'weights', and training goes on so"
        for step in told_after
    ]


async def test_a_step_with_a_joiner_is_checked(team, caplog):
    job, late = team(1, max_tasks=2), []
    drift = drifting({(1, 3)})

    async def step_fn(state, step):
        if step.index == 2:
            late.append(job.start(1, FIRST, step_fn, 5))
            await job.until_waiting(1)
        return await drift(state, step)

    await job.run(FIRST, step_fn, 5)
    await late[0]
    assert warned(caplog, "differs")[0].startswith("after step 3, the state of task 1 differs")


@pytest.mark.parametrize("steps", [2, 9])
async def test_fail_ends_the_job_before_anything_is_saved_or_returned(team, tmp_path, steps):
    options = {"verify_every": 2, "on_divergence": "fail", "checkpoints": Checkpoints(tmp_path, 2)}
    for error in await outcomes(team(2).start_all(FIRST, drifting({(1, 1)}), steps, **options)):
        assert isinstance(error, JobFailed)
        assert "the state of task 1 differs from that of task 0, in the leaf 'weights'" in str(
            error
        )
    assert not list(tmp_path.glob("step-*"))


def waiting_for_all(job, step_fn):
    """So that the others do not finish while one is on its way back."""

    async def wait_first(state, step):
        if step.index == 2 and (absent := set(job.clients) - set(step.members)):
            await job.until_waiting(*absent)
        return await step_fn(state, step)

    return wait_first


async def test_heal_replaces_the_minority_s_state_even_if_it_would_have_saved(team, tmp_path):
    job, wrong, saves = team(3), {(0, 1)}, Checkpoints(tmp_path, every=2, keep=None)
    options = {"verify_every": 2, "on_divergence": "heal", "checkpoints": saves}
    finals = await job.run(FIRST, waiting_for_all(job, drifting(wrong)), 5, **options)
    assert (ends(finals), wrong) == ([counted(5)] * 3, set())
    assert saves.restore(FIRST, 2)[0]["weights"] == counted(2)


@pytest.mark.parametrize("steps", [3, None])
async def test_what_goes_wrong_in_the_last_step_is_neither_saved_nor_returned(
    team, tmp_path, steps
):
    step_fn, saves = drifting({(0, 2)}, stop_at=None if steps else 2), Checkpoints(tmp_path, 3)
    workers = team(3).start_all(FIRST, step_fn, steps, on_divergence="heal", checkpoints=saves)
    assert ends(await outcomes(workers)) == [JobFinished, counted(3), counted(3)]
    assert len(list(tmp_path.glob("step-3/copy-*"))) == 1
    assert ends([saves.restore(FIRST)[0]]) == [counted(3)]


async def test_one_that_needs_healing_three_times_running_leaves(team):
    job, wrong_steps = team(2), []

    async def step_fn(state, step):
        new = await count_shards(state, step)
        if task_of(step) == 1:
            wrong_steps.append(step.index)
            return new + 1
        if workers[1].done():
            step.stop()
        return new

    workers = job.start_all(ZERO, step_fn, None, on_divergence="heal")
    final, error = await outcomes(workers)
    assert type(error) is CoordinationError
    assert "as this worker's has 3 times running" in str(error)
    assert len(wrong_steps) == 3
    assert final == counted((await job.status()).step)


async def test_a_job_never_starts_over_from_a_state_that_was_outvoted(team, monkeypatch):
    job, drop_out, restarted = team(3), Client.drop_out, []

    def start(task_id):
        return job.start(task_id, FIRST, drifting(set()), 3, on_divergence="heal")

    async def lose_the_others_first(client):
        if client.task_id == 0 and not restarted:
            for each in others:
                each.cancel()
            await outcomes(others)
            restarted.extend(map(start, (1, 2)))
        await drop_out(client)

    monkeypatch.setattr(Client, "drop_out", lose_the_others_first)
    outvoted, *others = job.start_all(FIRST, drifting({(0, 0)}), 3, on_divergence="heal")
    with pytest.raises(CoordinationError, match="must start over"):
        await outvoted
    assert ends(await outcomes([start(0), *restarted])) == [counted(3)] * 3


@pytest.mark.parametrize(
    ("digests", "since", "right"),
    [("abb", [1, 5, 5], (1, 2)), ("abab", [4, 4, 4, 2], (1, 3)), ("cba", [1, 1, 1], (0,))],
)
def test_the_largest_camp_is_right_then_the_longest_synced_then_the_lowest(digests, since, right):
    reports = dict(enumerate(map(StateReport, digests, since)))
    assert Verdict.of(reports).camps[0] == right


def miscounting(attempts):
    async def step_fn(state, step):
        attempts.append(step.index)
        odd = (task_of(step), step.index) == (1, 2) and attempts.count(2) <= 2
        # All change their number of shards in step 4, which is no fault.
        return state + await step.sum(np.int64(len(step.shards(8 if odd or step.index > 3 else 4))))

    return step_fn


@pytest.mark.parametrize(("policy", "total"), [("warn", 34), ("fail", 32), ("heal", 32)])
async def test_members_that_differ_in_their_shards_are_told_in_that_step(
    team, caplog, policy, total
):
    finals = await team(2).run(ZERO, miscounting([]), 6, on_divergence=policy)
    assert finals == [total] * 2
    [line] = warned(caplog, "step.shards(n)")
    assert "step 2" in line
    assert "(task 0 passed 4; task 1 passed 8)" in line


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        (
            {"adam": {"lr": 0.1, "betas": (0.9, np.nan)}, "clip": np.nan, "extra": 1},
            "config['adam']['lr'] is 0.1 here, but 0.01 in the job; "
            "config['extra'] is 1 here, but not set in the job; it must be the same",
        ),
        (None, "config is None here, but {"),
        ({"data": Path()}, "config must be a JSON value (Object of type PosixPath"),
        ("x" * 2**20, "may have 1,048,576"),
    ],
    ids=["keys", "none", "no JSON", "too large"],
)
async def test_a_worker_with_another_config_is_refused(team, config, complaint):
    job, job_s = (
        team(1, max_tasks=2),
        {"clip": np.nan, "adam": {"betas": [0.9, np.nan], "lr": 0.01}},
    )

    async def step_fn(state, step):
        with pytest.raises(InvalidRequest) as raised:
            await job.start(1, ZERO, count_shards, 1, config=config)
        assert complaint in str(raised.value)
        return await count_shards(state, step)

    assert await job.run(ZERO, step_fn, 1, config=job_s) == [counted(1)]


async def test_a_job_fails_if_most_workers_have_another_config_than_its_source(team):
    job = team(3)
    configs = [{"rates": [0] * 99 + [rate]} for rate in (10, 0.1, 0.1)]
    workers = [job.start(at, ZERO, count_shards, None, config=configs[at]) for at in range(3)]
    with pytest.raises(JobFailed, match=r"than task 0, .*\['rates'\]\[99\] is 0.1 here, but 10"):
        await workers[0]


async def test_a_joiner_warns_if_its_first_step_shards_the_state_anew(team, caplog):
    sharded = jax.NamedSharding(jax.make_mesh((jax.device_count(),), ("x",)), jax.P("x"))
    job, state = team(1, max_tasks=2), jax.numpy.zeros(jax.device_count())

    async def step_fn(state, step):
        if step.index == 1:
            joiners.append(job.start(1, initial, step_fn, 3))
            await job.until_waiting(1)
        return jax.device_put(state, sharded)

    joiners, initial = [], state
    await job.run(state, step_fn, 3)
    await joiners[0]
    assert caplog.text.count("a step changes the sharding of the leaf 'root'") == 1
