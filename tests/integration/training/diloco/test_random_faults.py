"""Faults at random moments, many a second. COORDSVC_TRAIN_RUNS sets the number of runs."""

import asyncio
import os
import random
from contextlib import suppress

import pytest

from coordsvc_client import JobFinished, Preempted
from coordsvc_client.jax import Checkpoints
from tests.integration.training.diloco.task import first_state, mark
from tests.integration.training.team import bits, strike

STEPS = 240


@pytest.mark.parametrize("seed", range(int(os.environ.get("COORDSVC_TRAIN_RUNS", "4"))))
@pytest.mark.sampled(4)
async def test_no_batch_enters_twice_and_all_end_with_one_model(team, tmp_path, caplog, seed):
    dice = random.Random(seed)
    size = dice.randint(2, 4)
    job, lives, twice = team(size, min_tasks=dice.randint(1, 2)), {}, []
    checkpoints = Checkpoints(tmp_path, every=7, keep=1) if seed % 3 != 2 else None
    options = {
        "sync_every": 8,
        "fragments": dice.choice([1, 2]),
        "delay": dice.randrange(4),
        "pace": dice.choice(["equal", "adaptive"]),
        "compress": dice.choice([None, "bfloat16"]),
        "checkpoints": checkpoints,
        "max_retries": 10**6,
    }

    async def inner_fn(params, count, step):
        params, count, was_there = mark(params, count, step.batch_index)
        if was_there and not step.replaying:
            twice.append(step.batch_index)
        late = step.index > STEPS / 2 and not striking.done()
        await asyncio.sleep(0.2 if late else dice.uniform(0, 0.004))
        return params, count

    async def keep_running(task_id):
        while True:
            life = lives[task_id] = job.start(task_id, first_state(), inner_fn, STEPS, **options)
            await asyncio.wait([life])
            if not life.cancelled():
                with suppress(Preempted):
                    return life.result()

    striking = asyncio.create_task(strike(job, lives, dice, per_second=10))
    finals = await asyncio.gather(*map(keep_running, range(size)), return_exceptions=True)
    await striking
    first, *others = (each for each in finals if not isinstance(each, JobFinished))
    assert not twice
    assert all(bits(each) == bits(first) for each in others)
    assert "differ" not in caplog.text
    assert sum(task.incarnation for task in (await job.status()).tasks.values()) > size
    if checkpoints is not None:
        assert bits(checkpoints.restore({"params": first})) == bits(({"params": first}, STEPS))
