"""Real processes, which fail if a batch enters the model twice."""

import sys
import zlib

import numpy as np
import pytest

from coordsvc_client.jax import Checkpoints
from tests.integration.training.diloco.task import STEPS, first_state
from tests.support.harness import ROOT

pytestmark = [pytest.mark.coordsvc(heartbeat_timeout=3, patience=150), pytest.mark.timeout(600)]


@pytest.fixture
async def started(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    await cluster.start(
        [sys.executable, "-m", "tests.integration.training.diloco.task", tmp_path], 3
    )
    await trains_on(cluster, 3)


async def trains_on(cluster, synced):
    job = await cluster.wait_until(lambda job: job.synced == synced and job.round > 1)
    await cluster.wait_until(lambda later: later.step > job.step)


async def finish(cluster, home):
    await trains_on(cluster, 3)
    (home / "hurry").touch()
    await cluster.wait_finished()
    saved, step = Checkpoints(home / "saved").restore({"params": first_state()[0]})
    assert step == STEPS
    for task in range(3):
        await cluster[task].expect(
            f"final {zlib.crc32(np.concatenate([*saved['params'].values()]))}"
        )


async def test_a_killed_worker_comes_back_and_the_others_repeat_nothing(started, cluster, tmp_path):
    await cluster.kill(0)
    await trains_on(cluster, 2)
    await cluster.restart(0)
    await finish(cluster, tmp_path)
    assert [x for x in range(3) if "every step once: True" in cluster[x].output] == [1, 2]
    assert "blocking copy" not in cluster[0].output


@pytest.mark.slow
async def test_a_kill_at_the_vote_a_freeze_and_the_death_of_all(started, cluster, tmp_path):
    async with cluster.when(1, arrives_at="end_loop"):
        await cluster.kill(1)
    await trains_on(cluster, 2)
    await cluster.restart(1)
    await trains_on(cluster, 3)
    await cluster.pause(2)
    await trains_on(cluster, 2)
    await cluster.resume(2)
    await trains_on(cluster, 3)
    await cluster.wait_until(lambda _: Checkpoints(tmp_path / "saved").all_steps())
    for task in range(3):
        await cluster.kill(task)
    await cluster.restart(0, 1, 2)
    await finish(cluster, tmp_path)
