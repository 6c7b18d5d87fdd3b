"""--group-size, on real processes, with stand-ins for what JAX does to the mates of a dead one."""

import asyncio
import sys

import pytest

from coordsvc.launch import Launcher, Plan
from coordsvc.launch.site import ThisMachine
from coordsvc_client import connect_sync
from coordsvc_proto.net.address import parse_addresses
from tests.integration.launcher.programs import job_at
from tests.support.harness import NEVER, PATIENCE, eventually, is_dead
from tests.support.marks import slow

# Each task does its part once all are admitted, in as many incarnations as TIMES says.
WORKER = """
    import atexit, os, resource, signal, time, coordsvc_client
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    def hang():
        time.sleep(3600)
    def send(number):
        os.kill(os.getpid(), number)
    def after(task, *states):
        while client.status().tasks[task].state not in states:
            time.sleep(0.01)
    def outlive(task):
        while True:
            try:
                os.kill(pids[task], 0)
            except ProcessLookupError:
                return
            time.sleep(0.01)
    def fail(then=int):
        try:
            raise ValueError("the real cause")
        finally:
            atexit.register(then)
    with coordsvc_client.connect_sync(preemption_signal="SIGUSR1") as client:
        print("pid", os.getpid())
        client.begin_loop()
        met = client.barrier("met", payload=b"%d" % os.getpid())
        pids = {task: int(pid) for task, pid in met.payloads.items()}
        if client.incarnation <= TIMES:
            eval(PARTS[client.task_id])
"""
DIES, HANGS = "send(signal.SIGKILL)", "hang()"
FREE = "task {} .*; restart with its mate task {}, which ended first"


def worker(*parts, times=1):
    return WORKER.replace("PARTS", repr(parts)).replace("TIMES", str(times))


def follows(task, how="os._exit(75)"):
    return f"after({task}, 'lost', 'failed', 'left'), {how}"


@pytest.fixture
def pair(run):
    """One group, whose mates are never killed for being slow."""
    flags = ("--group-size", 2, "--stop-timeout", NEVER)
    return lambda source, *more, **others: run(source, *flags, *more, **others)


@pytest.fixture
def apart(pair, coordinator):
    """The same, with a launcher for each task."""
    flags = (*job_at(coordinator), "--num-tasks", 2, "--first-task")
    return lambda source, *more: [pair(source, *flags, task, *more, workers=1) for task in (0, 1)]


def test_a_death_restarts_its_group_and_no_other(run):
    stays = "client.kv.get('back')"
    source = worker(stays, stays, HANGS, DIES).replace(
        "client.begin_loop()",
        "client.incarnation > 1 and (client.kv.set('back', b'', overwrite=True), exit())\n"
        "        client.begin_loop()",
    )
    launcher = run(source, "--group-size", 2, workers=4)
    launcher.succeeds()
    launcher.expect("killing task 2, because its mate task 3 was killed by SIGKILL")
    launcher.expect("task 3 killed by SIGKILL; restart 1 of 10")
    launcher.expect(FREE.format(2, 3))
    assert [launcher.out.count(f"[task {task}] pid") for task in (0, 1)] == [1, 1]


@pytest.mark.slow
def test_a_mate_s_restarts_are_not_used_up(pair):
    """Each is the cause once, and so each has one restart to pay."""
    parts = [
        f"{DIES} if client.incarnation == {task + 1} else ({follows(1 - task)})" for task in (0, 1)
    ]
    launcher = pair(worker(*parts, times=2), "--max-restarts", 1)
    launcher.succeeds()
    for task in (0, 1):
        launcher.expect(f"task {task} killed by SIGKILL; restart 1 of 1")
        launcher.expect(FREE.format(task, 1 - task))


REAL = "task 1 (exited with status 1|failed): ValueError: the real cause"
SLOW_TO_FAIL = "fail(then=lambda: outlive(0))"
CAUSES = {
    "75 comes first": (follows(1), SLOW_TO_FAIL, REAL),
    "an abort comes first": (follows(1, "os.abort()"), SLOW_TO_FAIL, REAL),
    "an error comes first": (follows(1, "1 / 0"), SLOW_TO_FAIL, REAL),
    "the cause never exits": (follows(1, "os.abort()"), "fail(then=hang)", REAL),
    "an error follows": (follows(1, "1 / 0"), DIES, "task 1 was killed by SIGKILL"),
    "all exit with 75": (follows(1), "os._exit(75)", "task 1 exited with status 75"),
}


@pytest.mark.parametrize("case", [next(iter(CAUSES)), *slow(*list(CAUSES)[1:])])
def test_a_program_that_always_fails_ends_with_its_real_cause(pair, case):
    *parts, cause = CAUSES[case]
    launcher = pair(worker(*parts, times=NEVER), "--max-restarts", 1)
    assert launcher.wait() == 1
    launcher.expect(f"no worker is left, as {cause}.*\n\\Z")
    launcher.expect("giving up on task 0 too")
    assert launcher.out.count("[task 0] pid") == 2


@pytest.mark.slow
@pytest.mark.parametrize("first", ["os._exit(75)", "send(signal.SIGTERM)"])
def test_a_mate_that_may_be_saving_is_waited_for(run, coordinator, tmp_path, first):
    """The other group's death comes later, so its mate's end shows that time has passed."""
    go = tmp_path / "go"
    saves = f"any(time.sleep(0.01) for _ in iter(lambda: os.path.exists({str(go)!r}), True))"
    source = worker(first, f"{saves}, print('saved'), os._exit(1)", follows(0, DIES), HANGS)
    flags = ("--group-size", 2, "--stop-timeout", NEVER, *job_at(coordinator))
    launcher = run(source, *flags, "--min-tasks", 4, workers=4)
    launcher.expect("task 3 killed with its group; restart")
    assert coordinator.task(0).incarnation == 1
    go.touch()
    launcher.expect(r"\[task 1\] saved")
    launcher.succeeds()


@pytest.mark.slow
def test_a_frozen_mate_is_not_waited_for_and_is_the_cause(pair):
    launcher = pair(worker(follows(1), "send(signal.SIGSTOP)"), "--heartbeat-timeout", 4)
    launcher.succeeds()
    launcher.expect("killing task 1, which is lost, because its mate task 0 exited with status 75")
    launcher.expect("task 1 killed with its group; restart 1 of 10")
    launcher.expect(FREE.format(0, 1))


@pytest.mark.slow
def test_a_task_that_is_done_ends_nobody_and_is_not_ended(run, coordinator):
    """Group 2's death comes last, and shows that time has passed. Group 3 keeps the job running."""
    late = f"after(0, 'done'), after(3, 'lost'), {DIES}"
    parts = ("0", HANGS, "atexit.register(hang)", f"after(2, 'done'), {DIES}", late, HANGS)
    launcher = run(worker(*parts, HANGS, HANGS), "--group-size", 2, *job_at(coordinator), workers=8)
    launcher.expect("task 5 killed with its group; restart")
    for task in (1, 2):
        assert not is_dead(int(launcher.expect(rf"task {task}\] pid (\d+)")[1]))


@pytest.mark.slow
def test_a_group_that_is_given_up_on_counts_whole(run):
    source = worker(*[HANGS] * 5, DIES)
    flags = ("--group-size", 2, "--min-tasks", 6, "--max-restarts", 0, "--stop-timeout", 0)
    launcher = run(source, *flags, workers=6)
    assert launcher.wait() == 1
    said = "given up on tasks 4-5, and min_tasks is 6; task 5 was killed by SIGKILL"
    assert launcher.err.endswith(said + "\n")


@pytest.mark.parametrize("how", ["os._exit(75)", *slow("os.abort()", "1 / 0")])
def test_a_death_under_another_launcher_uses_up_no_restart_here(pair, coordinator, how):
    flags = (*job_at(coordinator), "--num-tasks", 2, "--max-restarts", 0, "--first-task")
    source = worker(follows(1, how), DIES)
    here, there = (pair(source, *flags, task, workers=1) for task in (0, 1))
    assert there.wait() == 1
    here.expect(FREE.format(0, 1))
    coordinator.await_task(0, incarnation=2)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["os._exit(75)", "1 / 0"])
def test_two_launchers_do_not_both_excuse_a_failure(apart, how):
    launchers = apart(worker(follows(1, how), how, times=NEVER), "--max-restarts", 0)
    eventually(lambda: any("has used up" in each.err for each in launchers))


@pytest.mark.slow
def test_a_frozen_worker_is_replaced_once_its_mate_elsewhere_has_restarted(pair, serve):
    flags = (*job_at(serve("--heartbeat-timeout", 4)), "--num-tasks", 2, "--first-task")
    source = worker(follows(1), "send(signal.SIGSTOP), hang()")
    source = source.replace('"SIGUSR1"', '"SIGTERM"')  # So SIGTERM does not end it.
    here, there = (pair(source, *flags, task, workers=1) for task in (0, 1))
    there.succeeds()
    there.expect("stopping task 1, as .* a mate in its group had restarted")
    # Now and then faulthandler crashes on the stack of a thread that is just waking.
    there.expect("task 1 killed by SIG(KILL|SEGV); restart 1 of 10")
    here.succeeds()
    here.expect(FREE.format(0, 1))


@pytest.mark.slow
def test_a_worker_that_hangs_for_a_dead_mate_elsewhere_is_replaced_for_free(apart):
    here, there = apart(worker(HANGS, DIES))
    here.succeeds()
    here.expect("stopping task 0, as .* a mate in its group had restarted")
    here.expect(FREE.format(0, 1))
    there.expect("task 1 killed by SIGKILL; restart 1 of 10")


async def test_a_mate_that_still_waits_for_room_does_not_hold_up_the_end(coordinator):
    class Crowded(ThisMachine):
        async def start(self, command, environment, label, write):
            if label == "task 1":
                await asyncio.Event().wait()
            return await super().start(command, environment, label, write)

    plan = Plan([sys.executable, "-c", "exit(3)"], "job", range(2), 2, max_restarts=1, group_size=2)
    launcher = Launcher(plan, parse_addresses(coordinator.address), site=Crowded())
    assert await asyncio.wait_for(launcher.run(), PATIENCE) == 1


@pytest.mark.slow
def test_without_groups_status_75_is_a_failure_like_any_other(run):
    launcher = run(worker("os._exit(75)"), "--max-restarts", 0, workers=1)
    assert launcher.wait() == 1
    launcher.expect("task 0 exited with status 75, and has used up --max-restarts 0")


@pytest.mark.slow
def test_groups_that_only_the_program_declares_are_pointed_out(run):
    launcher = run(worker(HANGS, HANGS).replace("connect_sync(", "connect_sync(group_size=2, "))
    launcher.expect("has groups of 2 tasks; give --group-size 2")


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["-n", 3], "-n 3 is no multiple of --group-size 2; give 2 or 4"),
        (["-n", 1, "--num-tasks", 5], "--num-tasks 5 is no multiple of --group-size 2"),
        (["-n", 1, "--first-task", 1], "without --num-tasks, the job's size 1 is no multiple"),
        (["-n", 4, "--min-tasks", 1], "--min-tasks 1 is no multiple of --group-size 2; give 2"),
        (["-n", 4, "--max-tasks", 7], "--max-tasks 7 is no multiple of --group-size 2"),
        (["-n", 4, "--servers", 2], "train_ps, which cannot run in groups of 2; leave out"),
        (["-n", 4, "--jax"], "start JAX with coordsvc_client.jax.distributed"),
    ],
)
@pytest.mark.sampled(7)
def test_what_would_split_a_group_is_refused(pair, flags, said):
    launcher = pair("print('ran')", *flags, workers=None)
    assert (launcher.wait(), launcher.out) == (2, "")
    assert said in launcher.err.splitlines()[-1]


@pytest.fixture
def begun(coordinator):
    """A job of three groups, in which only task 3 is taken."""
    sizes = {"num_tasks": 2, "max_tasks": 6, "group_size": 2}
    with connect_sync(coordinator.address, job="job", task_id=3, **sizes):
        yield job_at(coordinator)


JOINS = "import os, time; print(os.environ['COORDSVC_GROUP_SIZE']); time.sleep(3600)"


def test_a_launcher_that_joins_adds_whole_groups_or_completes_one(run, begun):
    for workers, ids in ((1, "task 2"), (None, "tasks 0-1")):
        launcher = run(JOINS, *begun, workers=workers)
        launcher.expect(f"adding {ids} to job")
        launcher.expect(r"^\[task \d\] 2$")


@pytest.mark.slow
def test_a_launcher_that_joins_skips_a_group_that_is_begun(run, begun):
    run(JOINS, *begun, "--group-size", 2, workers=4).expect("adding tasks 0-1, 4-5 to job")


@pytest.mark.slow
def test_a_launcher_with_another_group_size_is_refused(run, begun):
    launcher = run(JOINS, *begun, "--group-size", 1, workers=None)
    assert (launcher.wait(), launcher.out) == (1, "")
    assert "--group-size is 1, but job 'job' has group_size = 2" in launcher.err
