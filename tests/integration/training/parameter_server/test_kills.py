"""Real processes, struck at the worst moments. Two are servers, and two workers."""

import asyncio
import json
import signal
import sys
from contextlib import suppress

import pytest

from coordsvc_client.jax import Checkpoints
from tests.integration.training.parameter_server.support import saved, violations
from tests.support.harness import ROOT, eventually, process_state

WIDTH = 1 << 15
pytestmark = [pytest.mark.coordsvc(heartbeat_timeout=3, patience=150), pytest.mark.timeout(600)]


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    for name in ("armed", "fired"):
        (tmp_path / name).mkdir()
    return tmp_path


def command(home, copies=2):
    return [sys.executable, "-m", "tests.integration.training.parameter_server.task", home, copies]


async def strike(cluster, home, point, number=signal.SIGKILL):
    """Returns the task that it has struck."""
    (home / "armed" / f"{number.name} {point}").touch()
    [fired] = await asyncio.to_thread(eventually, lambda: list((home / "fired").iterdir()))
    fired.unlink()
    task = int(fired.name.split()[-1])
    if number == signal.SIGKILL:
        assert await cluster[task].wait() == -signal.SIGKILL
    else:
        await asyncio.to_thread(eventually, lambda: process_state(cluster[task].pid) == "T")
    return task


async def trains_on(cluster, synced):
    job = await cluster.wait_until(lambda job: job.synced == synced and job.round > 1)
    await cluster.wait_until(lambda later: later.step >= job.step + 40)


async def finish(cluster, home):
    await trains_on(cluster, 4)
    (home / "stop").touch()
    await cluster.wait_finished()
    steps = check_checkpoint(home)
    for task in range(4):
        await cluster[task].expect(rf"final \[{steps}, \[\]\]")
    assert not list(home.glob("saved/**/unfinished"))


def check_checkpoint(home):
    steps, params, rows = saved(Checkpoints(home / "saved"), WIDTH)
    assert violations(steps, params, rows) == []
    return steps


def went_back(cluster):
    return any("the job goes back" in cluster[task].output for task in range(2))


async def test_a_worker_killed_in_mid_push_and_a_server_in_mid_replication(cluster, home):
    await cluster.start(command(home), 4)
    await trains_on(cluster, 4)
    victims = [await strike(cluster, home, each) for each in ("mid-push", "mid-replication")]
    assert victims[0] >= 2 > victims[1]
    await trains_on(cluster, 2)
    await cluster.restart(*victims)
    await finish(cluster, home)
    assert not went_back(cluster)


@pytest.mark.slow
async def test_each_server_in_turn_before_an_acknowledgement_in_a_save_and_at_a_round_s_end(
    cluster, home
):
    await cluster.start(command(home), 4)
    await trains_on(cluster, 4)
    outputs = []

    async def replace(task):
        await trains_on(cluster, 3)
        outputs.append(cluster[task].output)
        await cluster.restart(task)
        await trains_on(cluster, 4)

    for point in ("replicated", "mid-save"):
        await replace(await strike(cluster, home, point))
    for task, place in (
        (0, {"arrives_at": "end_loop"}),
        (1, {"after": "end_loop"}),
        (2, {"before": "on_round"}),
    ):
        async with cluster.when(task, **place):
            await cluster.kill(task, report=True)
        await replace(task)
    await finish(cluster, home)
    assert not went_back(cluster)
    assert "goes back" not in "".join(outputs)


@pytest.mark.slow
async def test_a_frozen_server_and_a_frozen_worker_wake_and_change_nothing(cluster, home):
    await cluster.start(command(home), 4)
    await trains_on(cluster, 4)
    for point in ("mid-replication", "mid-push"):
        task = await strike(cluster, home, point, signal.SIGSTOP)
        await trains_on(cluster, 3)
        await cluster.resume(task)
        await trains_on(cluster, 4)
    await finish(cluster, home)
    assert not went_back(cluster)
    assert {each.incarnation for each in (await cluster.status()).tasks.values()} == {1}


@pytest.mark.slow
async def test_a_server_that_wakes_with_an_old_shard_does_not_pass_it_off_as_current(cluster, home):
    await cluster.start(command(home), 4)
    await trains_on(cluster, 4)
    await cluster.pause(0)
    await trains_on(cluster, 3)
    await trains_on(cluster, 3)
    await cluster.kill(1, report=True)
    await cluster.resume(0)
    await cluster[0].expect("the job waits, since the only current copy of shard 0 may be on")
    await cluster.restart(1)
    await cluster[0].expect("the job goes back to its checkpoint")
    await finish(cluster, home)


@pytest.mark.slow
async def test_with_one_copy_a_preemption_loses_nothing_and_a_kill_goes_back(
    cluster, coordinator, home
):
    await cluster.start(command(home, copies=1), 4)
    await trains_on(cluster, 4)
    await coordinator.kill()
    await coordinator.restart()
    await trains_on(cluster, 4)
    assert not went_back(cluster)
    await cluster.preempt(1)
    assert await cluster[1].wait() == 1
    await cluster[0].expect("the job waits, since shard 1 has no server")
    assert Checkpoints(home / "saved").all_steps()[-1] >= (await cluster.status()).step
    await cluster.restart(1)
    await trains_on(cluster, 4)
    await cluster.restart(0)
    await cluster[0].expect("the job goes back to its checkpoint")
    await finish(cluster, home)


@pytest.mark.slow
@pytest.mark.coordsvc(data_links=True, heartbeat_timeout=3, patience=150)
async def test_a_server_that_nobody_can_reach_gives_way_and_comes_back(cluster, home):
    await cluster.start(command(home), 4)
    await trains_on(cluster, 4)
    await cluster.cut_links(1)
    await cluster[1].expect("task 1 cannot take part")
    job = await cluster.status()
    await cluster.wait_until(lambda later: later.step >= job.step + 40)
    await cluster.heal(1)
    # Calls that failed before the heal may put it out once more, though it counts as synced now.
    job = await cluster.status()
    await cluster.wait_until(lambda later: later.step >= job.step + 40)
    await finish(cluster, home)
    assert not went_back(cluster)


@pytest.mark.slow
def test_a_chaos_run(cli, home):
    flags = ("-n", 4, "--seed", 3, "--interval", 2, "--heartbeat-timeout", 3, "--duration", 400)
    flags += ("--faults", "all", "--max-faults", 10, "--out", home / "out", "--finish", "--json")
    run = cli("chaos", *flags, "--", *command(home))
    while run.popen.poll() is None and "no more faults" not in run.err:
        with suppress(AssertionError):  # Its faults may take longer than one wait.
            run.expect("no more faults")
    (home / "stop").touch()
    report = json.loads(run.succeeds())
    assert report["job_state"] == "finished"
    assert len({each["kind"] for each in report["faults"] if each["fired"]}) >= 4
    check_checkpoint(home)


@pytest.mark.slow
def test_the_launcher_gives_servers_no_accelerator_and_fails_a_job_that_has_lost_its_workers(cli):
    program = """if True:
        import os, coordsvc_client, optax
        from coordsvc_client.jax import train_ps_sync
        print("sees", [os.environ["CUDA_VISIBLE_DEVICES"]])
        with coordsvc_client.connect_sync() as client:
            train_ps_sync(client, 0.0, lambda *_: 1 / 0, 5, optimizer=optax.sgd(1))
    """
    flags = ("-n", 2, "--servers", 1, "--max-restarts", 1)
    run = cli("run", *flags, "--", sys.executable, "-c", program, CUDA_VISIBLE_DEVICES="7")
    assert run.wait() == 1
    assert "[task 0] sees ['']" in run.out
    assert "[task 1] sees ['7']" in run.out
    assert "given up on task 1, and the others cannot train without a worker" in run.err
