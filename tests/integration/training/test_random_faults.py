"""Faults at random moments, many a second. COORDSVC_TRAIN_RUNS sets the number of runs."""

import asyncio
import os
import random
from contextlib import suppress

import numpy as np
import pytest

from coordsvc_client import JobFinished, Preempted
from coordsvc_client.jax import Checkpoints, StepAborted
from tests.integration.training.team import ZERO, count_shards, counted, strike

STEPS = 60


@pytest.mark.parametrize("seed", range(int(os.environ.get("COORDSVC_TRAIN_RUNS", "4"))))
@pytest.mark.sampled(2)
async def test_every_step_sees_the_right_state(team, tmp_path, seed):
    dice = random.Random(seed)
    size = dice.randint(2, 4)
    job, lives, wrong = team(size, min_tasks=dice.randint(1, 2)), {}, []
    checkpoints = Checkpoints(tmp_path, every=7, keep=1) if seed % 2 else None
    commits, stops = seed % 4 in (0, 1), seed % 3 == 0

    async def step_fn(state, step):
        if state != counted(step.index):
            wrong.append(step.index)
        if step.index == STEPS - 1 and not striking.done():
            raise StepAborted("the faults are not over")
        await asyncio.sleep(dice.uniform(0, 0.004))
        state = await count_shards(state, step)
        if stops and (step.index, step.rank) == (STEPS - 1, 0):
            step.stop()
        if commits:
            await step.commit()
            await asyncio.sleep(dice.uniform(0, 0.002))
        return state

    async def keep_running(task_id):
        while True:
            options = {"checkpoints": checkpoints, "max_retries": 10**6, "verify_every": 5}
            life = lives[task_id] = job.start(
                task_id, ZERO, step_fn, None if stops else STEPS, **options
            )
            await asyncio.wait([life])
            if not life.cancelled():
                with suppress(Preempted):
                    return life.result()

    striking = asyncio.create_task(strike(job, lives, dice))
    finals = await asyncio.gather(*map(keep_running, range(size)), return_exceptions=True)
    await striking
    assert not wrong
    assert {each for each in finals if not isinstance(each, JobFinished)} == {counted(STEPS)}
    assert sum(task.incarnation for task in (await job.status()).tasks.values()) > size
    if checkpoints is not None:
        assert checkpoints.restore(np.int64(0)) == (counted(STEPS), STEPS)
