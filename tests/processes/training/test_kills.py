"""Real processes train a dropout MLP, and whatever befalls them, the weights come out the same."""

import random
import signal
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import load_digits

from tests.processes.harness import Coordinator, Process, eventually, process_state

WORKER = Path(__file__).parent / "digits_worker.py"
STEPS = 350
DIGITS = load_digits()


class Run:
    def __init__(self, home, python, coordinator, size, every=0):
        self.home, self.coordinator, self.size = home, coordinator, size
        self.workers = {}
        self._python, self._every = python, every
        for name in ("armed", "fired"):
            (home / name).mkdir(parents=True, exist_ok=True)
        np.savez(home / "digits.npz", images=np.float32(DIGITS.data / 16), labels=DIGITS.target)

    def start(self, *task_ids, devices=1, **variables):
        for task_id in task_ids or range(self.size):
            variables |= self.coordinator.variables(task_id, self.size)
            variables["JAX_NUM_CPU_DEVICES"] = str(devices)
            self.workers[task_id] = self._python(WORKER, self.home, STEPS, self._every, **variables)

    def allow(self, step):
        """Full speed up to this step, and ever slower after it."""
        (self.home / "allowance.new").write_text(str(step))
        (self.home / "allowance.new").rename(self.home / "allowance")

    def reach(self, step):
        def there():
            self.check_alive()
            status = self.coordinator.status()
            return status and status.synced == self.size and status.step >= step and status.step

        return eventually(there)

    def check_alive(self):
        for worker in self.workers.values():
            assert worker.popen.poll() is None, worker.err

    def arm(self, point, number=signal.SIGKILL):
        (self.home / "armed" / f"{number.name} {point}").touch()

    def fired(self):
        return [each.name.split()[0] for each in (self.home / "fired").iterdir()]

    def await_kill(self):
        def dead():
            return [id_ for id_, each in self.workers.items() if each.popen.poll() is not None]

        victim = eventually(dead)[0]
        assert self.workers[victim].wait() == -signal.SIGKILL, self.workers[victim].err
        del self.workers[victim]
        self.coordinator.await_task(victim, state="lost")
        return victim

    def finish(self):
        """The final weights, once they are seen to be the same bits on every worker."""
        self.allow(STEPS)
        finals = []
        for task_id, worker in self.workers.items():
            worker.succeeds()
            with np.load(self.home / f"final-{task_id}.npz") as final:
                finals.append(dict(final))
        for final in finals:
            np.testing.assert_equal(final, finals[0])
        return finals[0]


@pytest.fixture(scope="module")
def one_worker_s_weights(tmp_path_factory):
    server = Process(
        ["-m", "coordsvc", "serve", "--listen", "127.0.0.1:0", "--store", "memory"], {}
    )
    home = tmp_path_factory.mktemp("alone")
    run = Run(
        home,
        lambda *args, **env: Process(args, env | {"JAX_PLATFORMS": "cpu"}),
        Coordinator(server),
        1,
    )
    try:
        run.start()
        weights = run.finish()
    finally:
        for process in (*run.workers.values(), server):
            process.reap()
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
def job(tmp_path, python, serve):
    def make(size, every=0, heartbeat=10):
        coordinator = serve("--reconnect-grace", 0.2, "--heartbeat-timeout", heartbeat)
        return Run(tmp_path, python, coordinator, size, every)

    return make


def test_four_workers_with_1_2_4_and_8_devices(job, agrees):
    run = job(4)
    for task_id, devices in enumerate([2, 1, 4, 8]):
        run.start(task_id, devices=devices)
    agrees(run.finish())
    assert run.coordinator.status().round == STEPS + 1


@pytest.mark.timeout(600)
def test_four_workers_and_twenty_kills(job, agrees):
    episodes = [["any"], ["any", "any"], *[["any", "mid-copy-in"], ["any", "mid-copy-out"]] * 2]
    episodes += [["any"], *[["mid-sum"]] * 4, *[["mid-save"], ["mid-upload"]] * 2]
    dice, run, victims = random.Random(3), job(4, every=5), []
    dice.shuffle(episodes)
    run.allow(0)
    run.start()
    for episode in episodes:
        run.allow((step := run.reach(1)) + 4)
        # Past the step in which the last victim rejoined, so that all hold the state.
        run.reach(step + dice.randrange(1, 4))
        down = []
        for point in episode:
            if point == "any":
                time.sleep(dice.uniform(0, 0.03))
                run.workers[dice.choice(sorted(run.workers))].signal(signal.SIGKILL)
            elif point.startswith("mid-copy"):
                run.arm(point)
                run.start(down.pop())
            else:
                run.arm(f"{point}-{dice.randrange(4)}" if point == "mid-sum" else point)
            down.append(run.await_kill())
            victims.append(down[-1])
        run.start(*down)
    run.reach(1)
    agrees(run.finish())

    assert len(victims) == 20
    assert set(victims) == {0, 1, 2, 3}
    planned = Counter(point for episode in episodes for point in episode if point != "any")
    assert Counter(run.fired()) == planned
    assert run.coordinator.status().round - (STEPS + 1) <= 20, "a kill costs at most one step"
    assert "being done again" not in "".join(each.err for each in run.workers.values())
    assert not list(run.home.glob("local/drafts/*"))
    assert len(list(run.home.glob("local/step-*"))) == len(list(run.home.glob("bucket/*"))) == 2


def test_a_worker_frozen_in_mid_sum_is_left_behind_and_rejoins_when_it_thaws(job, agrees):
    run = job(3, heartbeat=3)
    run.allow(5)
    run.start()
    run.reach(3)
    run.arm("mid-sum-0", signal.SIGSTOP)
    eventually(lambda: process_state(run.workers[0].pid) == "T")
    frozen_at = run.coordinator.status().step
    eventually(lambda: run.coordinator.status().step > frozen_at)
    run.workers[0].signal(signal.SIGCONT)
    run.reach(frozen_at + 2)
    agrees(run.finish())
    assert run.coordinator.task(0).incarnation == 1


def test_sigterm_and_then_the_loss_of_every_worker_their_disks_and_the_coordinator(
    job, agrees, tmp_path
):
    run = job(3, every=STEPS)
    run.allow(20)
    run.start()
    run.reach(20)
    leaving = run.workers.pop(0)
    leaving.signal(signal.SIGTERM)
    assert (leaving.wait(), leaving.err) == (1, "preempted\n")
    saved = eventually(lambda: run.coordinator.task(1).metrics.get("checkpoint_step"))
    assert run.coordinator.task(2).state == "synced"
    assert all("tried again" not in worker.err for worker in run.workers.values())
    for process in (*run.workers.values(), run.coordinator.process):
        process.signal(signal.SIGKILL)
        process.wait()

    run = job(2, every=STEPS)
    run.start(LOCAL_DIRECTORY=str(tmp_path / "another disk"))
    agrees(run.finish())
    assert run.coordinator.status().round == STEPS - saved + 1
