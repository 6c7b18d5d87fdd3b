"""A group's processes end together and come back together, with no launcher to help them."""

import signal

import pytest

from tests.support.harness import Proxy, Questions, eventually, free_address, is_dead

pytestmark = pytest.mark.slow
ENDED_WITH_GROUP = 75

# It trains until the file STOP is there. Task 3 does TROUBLE in step 3 of its first life.
TRAINS = """
    from jax.experimental.multihost_utils import sync_global_devices

    with connect_sync(preemption_signal="SIGTERM") as client, distributed(client, "gloo"):
        steps = []

        def step_fn(state, step):
            steps.append(step.index)
            print("step", step.index, "of", step.members)
            if (TASK, client.incarnation, step.index) == (3, 1, 3):
                exec(os.environ.get("TROUBLE", ""))
            sync_global_devices("a collective")
            time.sleep(0.02)
            if TASK % 2 and os.path.exists(os.environ["STOP"]):
                step.stop()
            return counting(state, step)

        saves = Checkpoints(os.environ["STOP"] + "-saves", every=10**6)
        final = train_sync(client, zeros(), step_fn, None, checkpoints=saves, step_timeout=20)
        assert whole(final).tolist() == [6 * (steps[-1] + 1)] * 8
"""


@pytest.fixture
def job(start, serve, tmp_path):
    class Job:
        coordinator = serve("--heartbeat-timeout", 3, "--join-timeout", 1)

        def start(self, *task_ids, size=4, via=None, **variables):
            variables["STOP"] = str(tmp_path / "stop")
            return start(via or self.coordinator, TRAINS, *task_ids, size=size, **variables)

        def finish(self, *workers):
            (tmp_path / "stop").touch()
            for each in workers:
                each.succeeds()

    return Job()


@pytest.mark.parametrize(
    ("trouble", "its_end", "its_words"),
    [
        ("os.kill(os.getpid(), 9)", -signal.SIGKILL, ""),
        ("1 / 0", 1, "ZeroDivisionError"),
        ("raise StepAborted('in this process alone')", 1, "rank 1 alone has given up the step"),
    ],
)
def test_a_mate_in_a_collective_is_ended_and_the_group_comes_back(job, trouble, its_end, its_words):
    *others, mate, victim = job.start(TROUBLE=trouble)
    assert (victim.wait(), mate.wait()) == (its_end, ENDED_WITH_GROUP)
    assert its_words in victim.err
    assert "task 2 ends, to restart with its group: task 3, of the same group" in mate.err
    others[0].expect(r"step 4 of \(0,\)")
    back = job.start(2, 3)
    back[0].expect(r"of \(0, 2\)")
    job.finish(*others, *back)


@pytest.mark.parametrize("frozen", [2, 3])
def test_a_frozen_process_ends_its_mate_once_the_job_goes_on_without_them(job, frozen):
    workers = job.start()
    workers[frozen].expect("step 2")
    workers[frozen].signal(signal.SIGSTOP)
    assert workers[frozen ^ 1].wait() == ENDED_WITH_GROUP
    assert f"task {frozen}, of the same group, is lost" in workers[frozen ^ 1].err
    back = job.start(2, 3)  # The frozen one still has its port, and its address is still a key.
    back[0].expect(r"of \(0, 2\)")
    workers[frozen].signal(signal.SIGCONT)
    assert workers[frozen].wait()
    job.finish(*workers[:2], *back)


def test_the_only_group_outlives_a_loss_with_no_exit(job):
    workers = job.start(size=2)
    for victim in (1, 0):
        step = eventually(lambda: (status := job.coordinator.status()) and status.step)
        workers[victim].signal(signal.SIGSTOP)
        job.coordinator.await_task(victim, state="lost")
        job.coordinator.await_task(1 - victim, state="unsynced")
        workers[victim].signal(signal.SIGCONT)
        eventually(lambda step=step: job.coordinator.status().step > step + 10)
    job.finish(*workers)
    assert job.coordinator.process.err.count("starts with tasks 0-1") >= 3
    assert {each.incarnation for each in job.coordinator.status().tasks.values()} == {1}


def test_a_notice_to_one_process_has_its_group_save_and_leave(job):
    workers = job.start(size=2)
    workers[1].expect("step 2")
    workers[1].signal(signal.SIGTERM)
    for each in workers:
        assert each.wait() == 1
        assert "Preempted" in each.err
    last = int(workers[0].out.split()[-3])
    back = job.start(size=2)
    assert int(back[0].expect(r"step (\d+)")[1]) == last + 1
    job.finish(*back)


def test_a_preempted_group_saves_while_the_coordinator_is_away(job, tmp_path):
    proxy = Proxy(job.coordinator.address)
    try:
        workers = job.start(size=2, via=Questions(proxy.address))
        workers[1].expect("step 2")
    finally:
        proxy.close()
    workers[1].signal(signal.SIGTERM)
    eventually(lambda: any(tmp_path.glob("stop-saves/step-*/copy-*/manifest.json")))
    assert not any(is_dead(each.pid) for each in workers)


def test_a_program_may_start_jax_distributed_by_itself(start, serve, tmp_path):
    source = """
        at = os.environ["SERVICE"]
        jax.distributed.initialize(
            at, 2, TASK, cluster_detection_method="deactivate", coordinator_bind_address=at
        )
        with connect_sync() as client:
            assert whole(train_sync(client, zeros(), counting, 3)).tolist() == [18] * 8
    """
    for each in start(serve(), source, size=2, SERVICE=free_address()):
        each.succeeds()


def test_a_process_whose_mate_never_comes_says_so(start, serve):
    source = """
        with connect_sync() as client, distributed(client, "gloo", timeout=0.5):
            pass
    """
    for each, missing in zip(start(serve(), source, 0, 3, size=4), (1, 2), strict=True):
        assert each.wait() == 1
        assert f"and after 0.5 s it lacks [{missing}]" in each.err


def test_a_process_that_waits_for_its_mate_hears_of_the_job_s_end(job):
    workers = job.start(size=2, COORDSVC_MAX_TASKS="4")
    workers[0].expect("step 2")
    [latecomer] = job.start(2, size=2, COORDSVC_MAX_TASKS="4")
    job.coordinator.await_task(2, state="unsynced")
    job.finish(*workers)
    latecomer.expect("JobFinished: job 'job' has finished while this task waited for its group")
