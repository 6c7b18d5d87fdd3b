"""Real processes train a dropout MLP, and whatever befalls them, the weights come out the same."""

import asyncio
import random
import signal
import sys
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import load_digits

from coordsvc.chaos.clock import until
from tests.support.harness import PATIENCE, Coordinator, Process, process_state

WORKER = Path(__file__).parent / "digits_worker.py"
pytestmark = pytest.mark.coordsvc(reconnect_grace=0.2, patience=120)
STEPS = 350
DIGITS = load_digits()


class Run:
    def __init__(self, home, cluster, size, every=0, join="blocking"):
        self.join = join
        self.home, self.cluster, self.size = home, cluster, size
        self.up = set()
        self._command = [sys.executable, WORKER, home, STEPS, every]
        prepare(home)

    async def start(self, *task_ids, devices=1, **variables):
        self.up.update(tasks := task_ids or range(self.size))
        variables |= {"JAX_NUM_CPU_DEVICES": devices, "JOIN": self.join}
        await self.cluster.start(self._command, self.size, tasks=tasks, env=variables)

    def allow(self, step):
        """Full speed up to this step, and ever slower after it."""
        (self.home / "allowance.new").write_text(str(step))
        (self.home / "allowance.new").rename(self.home / "allowance")

    async def reach(self, step):
        there = await self.cluster.wait_until(
            lambda job: job.synced == self.size and job.step >= step
        )
        return there.step

    def arm(self, point, number=signal.SIGKILL):
        (self.home / "armed" / f"{number.name} {point}").touch()

    def fired(self):
        return [each.name.split()[0] for each in (self.home / "fired").iterdir()]

    async def await_kill(self):
        def dead():
            return [task_id for task_id in self.up if self.cluster[task_id].returncode]

        assert await until(dead, 2 * PATIENCE)
        (victim,) = dead()
        assert await self.cluster[victim].wait() == -signal.SIGKILL, self.cluster[victim].output
        self.up.remove(victim)
        await self.cluster.wait_for(victim, state="lost")
        return victim

    async def finish(self):
        """The final weights, once they are seen to be the same bits on every worker."""
        self.allow(STEPS)
        await self.cluster.wait_finished()
        finals = [final_weights(self.home, task_id) for task_id in self.up]
        for final in finals:
            np.testing.assert_equal(final, finals[0])
        return finals[0]


def prepare(home):
    for name in ("armed", "fired"):
        (home / name).mkdir(exist_ok=True)
    np.savez(home / "digits.npz", images=np.float32(DIGITS.data / 16), labels=DIGITS.target)


def final_weights(home, task_id):
    with np.load(home / f"final-{task_id}.npz") as final:
        return dict(final)


def run_undisturbed(home, size, every=0, **variables):
    """With a coordinator of its own. Returns the weights and the number of rounds."""
    prepare(home)
    server = Process(["-m", "coordsvc", "serve", "--listen=127.0.0.1:0", "--store=memory"], {})
    workers = []
    try:
        coordinator = Coordinator(server)
        for task_id in range(size):
            variables |= coordinator.variables(task_id, size) | {"JAX_PLATFORMS": "cpu"}
            workers.append(Process([WORKER, home, STEPS, every], variables))
        for worker in workers:
            worker.succeeds()
        return final_weights(home, 0), coordinator.status().round
    finally:
        for process in (*workers, server):
            process.reap()


@pytest.fixture(scope="module")
def one_worker_s_weights(tmp_path_factory):
    weights, _ = run_undisturbed(tmp_path_factory.mktemp("alone"), 1)
    hidden = np.tanh(DIGITS.data / 16 @ weights["hidden"] + weights["hidden bias"])
    guesses = (hidden @ weights["out"] + weights["out bias"]).argmax(axis=1)
    assert np.mean(guesses == DIGITS.target) > 0.95
    return weights


@pytest.fixture
def agrees(one_worker_s_weights):
    def check(weights):
        # A single shard skipped or counted twice moves them by over a hundred times as much.
        for name, expected in one_worker_s_weights.items():
            np.testing.assert_allclose(weights[name], expected, rtol=0, atol=1e-5)
            print(name, "differs by", np.abs(weights[name] - expected).max())

    return check


@pytest.fixture
def job(tmp_path, cluster):
    return partial(Run, tmp_path, cluster)


@pytest.mark.slow
async def test_four_workers_with_1_2_4_and_8_devices(job, cluster, agrees):
    run = job(4)
    for task_id, devices in enumerate([2, 1, 4, 8]):
        await run.start(task_id, devices=devices)
    agrees(await run.finish())
    assert len(cluster.rounds) == STEPS + 1


IN_A_JOIN = ("mid-copy-in", "mid-copy-out", "mid-totals", "mid-replay", "at-comparison")
EPISODES = {
    "blocking": [
        *[["any"], ["any", "any"], ["after-commit"]],
        *[["any", "mid-copy-in"], ["any", "mid-copy-out"], ["mid-save"], ["mid-upload"]] * 2,
        *[["mid-sum"]] * 4,
    ],
    "background": [
        *[["any"], ["any", "any"], ["after-commit"], ["mid-save"], ["mid-upload"]],
        *[["any", each] for each in IN_A_JOIN],
        *[["mid-sum"]] * 4,
    ],
}


@pytest.mark.timeout(600)
@pytest.mark.slow
@pytest.mark.parametrize("join", EPISODES)
async def test_four_workers_and_twenty_kills(job, cluster, agrees, join):
    episodes = list(EPISODES[join])
    dice, run, victims = random.Random(3), job(4, every=5, join=join), []
    dice.shuffle(episodes)
    run.allow(0)
    await run.start()
    for episode in episodes:
        run.allow((step := await run.reach(1)) + 4)
        # Past the step in which the last victim rejoined, so that all hold the state.
        await run.reach(step + dice.randrange(1, 4))
        down = []
        for point in episode:
            if point == "any":
                await asyncio.sleep(dice.uniform(0, 0.03))
                await cluster.kill(dice.choice(sorted(run.up)))
            elif point in IN_A_JOIN:
                run.arm(point)
                await run.start(down.pop())
            else:
                run.arm(f"{point}-{run.fired().count(point)}" if point == "mid-sum" else point)
            down.append(await run.await_kill())
            victims.append(down[-1])
        await run.start(*down)
    await run.reach(1)
    agrees(await run.finish())

    assert len(victims) == 20
    assert set(victims) == {0, 1, 2, 3}
    planned = Counter(point for episode in episodes for point in episode if point != "any")
    assert Counter(run.fired()) == planned
    assert cluster.rounds[-1].number - (STEPS + 1) <= 20, "a kill costs at most one step"
    assert not any(each.rolled_back_from for each in cluster.rounds)
    assert not any("falls back" in cluster[each].output for each in range(4))
    assert not list(run.home.glob("local/drafts/*"))
    assert len(list(run.home.glob("local/step-*"))) == len(list(run.home.glob("bucket/*"))) == 2


@pytest.mark.coordsvc(heartbeat_timeout=3)
@pytest.mark.slow
async def test_a_worker_frozen_in_mid_sum_is_left_behind_and_rejoins_when_it_thaws(
    job, cluster, agrees
):
    run = job(3)
    await run.start()
    async with cluster.when(0, after="end_loop", step=3):
        run.arm("mid-sum-0", signal.SIGSTOP)
    async with cluster.when(1, before="end_loop", step=6):
        assert process_state(cluster[0].pid) == "T"
        await cluster.resume(0)
        await cluster.wait_for(0, waiting_at="begin_loop")
    agrees(await run.finish())
    assert [(each.step, each.joined) for each in cluster.rounds[1:] if each.joined] == [(7, (0,))]
    assert (await cluster.status()).tasks[0].incarnation == 1


@pytest.mark.slow
async def test_sigterm_and_then_the_loss_of_every_worker_their_disks_and_the_coordinator(
    job, cluster, agrees, tmp_path
):
    run = job(3, every=STEPS)
    run.allow(20)
    await run.start()
    async with cluster.when(0, before="end_loop", step=20):
        await cluster.preempt(0)
    assert (await cluster[0].wait(), cluster[0].output) == (1, "preempted\n")
    status = await cluster.wait_until(lambda job: "checkpoint_step" in job.tasks[1].metrics)
    assert status.tasks[1].metrics["checkpoint_step"] == 21
    assert status.tasks[2].state == "synced"
    assert "tried again" not in cluster[1].output + cluster[2].output
    await cluster.kill(1, 2)

    run.allow(STEPS)
    weights, rounds = run_undisturbed(tmp_path, 2, STEPS, LOCAL_DIRECTORY=str(tmp_path / "other"))
    agrees(weights)
    assert rounds == STEPS - 21 + 1
