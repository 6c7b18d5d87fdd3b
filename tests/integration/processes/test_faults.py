"""SIGKILL and SIGSTOP at every point of the loop. The cluster checks the guarantees."""

import json
import signal
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

pytestmark = pytest.mark.coordsvc(reconnect_grace=0.5, heartbeat_timeout=2, join_timeout=2)

WORKER = Path(__file__).with_name("loop_worker.py")
STEPS, VICTIM = 8, 0
FAULT_STEP, REJOIN_STEP = 2, 5

BEFORE_THE_LOOP = ["before data_ready", "arrives_at data_ready", "after data_ready"]
IN_THE_LOOP = [
    "arrives_at begin_loop",
    "after begin_loop",
    "arrives_at end_loop",
    "after end_loop",
    f"saving step {FAULT_STEP}",
    "before checkpoint",
    "arrives_at checkpoint",
    "after checkpoint",
]
AFTER_THE_LOOP = ["after begin_loop", "after leaving"]


def either_fault_at(points, *quick):
    """Each fault at each point. `make test` runs only the pairs in `quick`."""
    pairs = [(point, fault) for point in points for fault in ("kill", "pause")]
    assert set(quick) <= set(pairs)
    cases = [pytest.param(*each, marks=() if each in quick else pytest.mark.slow) for each in pairs]
    return pytest.mark.parametrize(("point", "fault"), cases)


class Job:
    def __init__(self, cluster, directory):
        self._cluster = cluster
        self._directory = directory
        self._command = [sys.executable, WORKER, directory, STEPS]

    async def start(self, *tasks, stall=""):
        await self._cluster.start(self._command, 3, tasks=tasks, env={"STALL": stall})

    @asynccontextmanager
    async def started_and_held_at(self, point, step=None):
        moment, _, barrier = point.partition(" ")
        if barrier in ("data_ready", "begin_loop", "end_loop", "checkpoint"):
            held = self._cluster.when(VICTIM, step=step, **{moment: barrier})
            await self.start(VICTIM, 1, 2)
            async with held:
                yield
        else:
            await self.start(VICTIM, stall=point)
            await self.start(1, 2)
            await self._cluster[VICTIM].expect("stalled")
            yield
            (self._directory / "go").touch()

    async def strike(self, fault):
        await getattr(self._cluster, fault)(VICTIM)

    async def revive(self, fault):
        await (self._cluster.restart if fault == "kill" else self._cluster.resume)(VICTIM)

    async def finish(self):
        """Returns the members of the last round that ran each step."""
        await self._cluster.wait_finished()
        assert json.loads((self._directory / f"{STEPS}.state").read_text()) == list(range(STEPS))
        return {each.step: each.members for each in self._cluster.rounds}


@pytest.fixture
def job(cluster, tmp_path):
    return Job(cluster, tmp_path)


@either_fault_at(BEFORE_THE_LOOP, ("arrives_at data_ready", "kill"))
async def test_the_start_waits_for_the_victim(job, cluster, point, fault):
    async with job.started_and_held_at(point):
        await job.strike(fault)
    lost = await cluster.wait_for(VICTIM, state="lost")
    assert "disconnected or was silent for --heartbeat-timeout" in lost.last_error
    assert (await cluster.status()).round == 0
    await job.revive(fault)
    assert set((await job.finish()).values()) == {(0, 1, 2)}


@pytest.mark.coordsvc(heartbeat_timeout=600)
@pytest.mark.slow
async def test_a_set_up_barrier_may_release_before_a_death_is_noticed(job, cluster):
    async with job.started_and_held_at("arrives_at data_ready"):
        await cluster.pause(VICTIM)
    await cluster.wait_for(1, waiting_at="begin_loop")
    await cluster.restart(VICTIM)
    assert set((await job.finish()).values()) == {(0, 1, 2)}


@either_fault_at(IN_THE_LOOP, ("arrives_at end_loop", "kill"), ("arrives_at end_loop", "pause"))
async def test_the_others_train_on_and_the_victim_rejoins(job, cluster, point, fault):
    later = cluster.when(1, before="end_loop", step=REJOIN_STEP)
    async with job.started_and_held_at(point, FAULT_STEP):
        await job.strike(fault)
    async with later:
        assert (await cluster.status()).tasks[VICTIM].state == "lost"
        await job.revive(fault)
        await cluster.wait_for(VICTIM, state="unsynced", waiting_at="begin_loop")
    members = await job.finish()
    assert members[FAULT_STEP - 1] == members[REJOIN_STEP + 1] == (0, 1, 2)
    assert members[REJOIN_STEP - 1] == members[REJOIN_STEP] == (1, 2)


@either_fault_at(AFTER_THE_LOOP, ("after leaving", "kill"))
async def test_the_job_finishes_without_the_victim_which_never_trains_alone(
    job, cluster, point, fault
):
    async with job.started_and_held_at(point, STEPS):
        await job.strike(fault)
    await cluster.wait_until(lambda status: status.state == "finished")
    await job.revive(fault)
    await job.finish()
    assert ("finished by the others" in cluster[VICTIM].output) == (fault == "kill")


@pytest.mark.slow
async def test_a_frozen_worker_that_wakes_after_its_replacement_is_superseded(job, cluster):
    later = cluster.when(1, before="end_loop", step=REJOIN_STEP)
    async with job.started_and_held_at(f"saving step {FAULT_STEP}"):
        await cluster.pause(frozen := cluster[VICTIM])
    await job.start(VICTIM)
    async with later:
        await cluster.wait_for(VICTIM, incarnation=2)
        await cluster.resume(frozen)
        assert await frozen.wait() == 1
    assert "superseded" in frozen.output
    await job.finish()


def test_a_task_says_why_it_waits_to_leave_when_the_coordinator_is_dead(serve, script):
    coordinator = serve()
    worker = script(
        """
        import coordsvc_client
        coordsvc_client._session.transport._QUIET_OUTAGE = 0
        with coordsvc_client.connect_sync(connect_timeout=600):
            print("connected")
            input()
        """,
        **coordinator.variables(),
    )
    worker.expect("connected")
    coordinator.process.signal(signal.SIGKILL)
    worker.expect("waiting for a coordinator")
    worker.go_on()
    worker.expect(r"task 0 is waiting to be recorded as done .* for at most \d+ s more")
