"""Groups under `coordsvc chaos` and the fixtures, with stand-ins for what JAX does to mates."""

import json
import signal
import sys
import textwrap
from dataclasses import replace

import pytest

from coordsvc.chaos.record.history import OK, Event, Fault, History, Operation, RoundView
from coordsvc.chaos.record.history_file import load
from coordsvc.chaos.report.figures import figures
from tests.support.marks import slow

# When a mate is gone, a watchdog does what REACTION says.
WORKER = """
    import os, resource, sys, threading, time, coordsvc_client
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    def watch(client):
        try:
            while client.status().tasks[client.task_id ^ 1].state not in ("lost", "failed"):
                time.sleep(0.05)
        except coordsvc_client.CoordinationError:
            return
        eval(os.environ["REACTION"])
    with coordsvc_client.connect_sync(preemption_signal="SIGTERM") as client:
        watchdog = threading.Thread(target=watch, args=(client,), daemon=True)
        for rnd in client.loop(int(os.environ.get("STEPS", 10**6))):
            with rnd:
                if "REACTION" in os.environ and not watchdog.ident:
                    watchdog.start()
                assert os.environ.get("FAILS_AT") != f"{client.task_id} {rnd.step}", "its own bug"
                time.sleep(0.02)
                client.barrier("end_loop")
"""
COMMAND = [sys.executable, "-c", textwrap.dedent(WORKER)]
ENDS, ABORTS = "os._exit(75)", "os.abort()"


def absences(cluster):
    return [(each.step, each.departed) for each in cluster.rounds if each.departed]


async def test_a_group_drops_out_and_comes_back(cluster):
    await cluster.start(COMMAND, 4, group_size=2, env={"STEPS": 8, "REACTION": ABORTS})
    async with cluster.when(3, arrives_at="end_loop", step=2):
        await cluster.kill(3, report=True)
    async with cluster.when(0, before="end_loop", step=4):
        await cluster.wait_until(lambda _: cluster[2].returncode == -signal.SIGABRT)
        await cluster.restart(2, 3)
        for task in (2, 3):
            await cluster.wait_for(task, waiting_at="begin_loop", incarnation=2)
    async with cluster.when(2, arrives_at="end_loop"):
        assert (await cluster.status()).step == 5
    await cluster.wait_finished()
    assert absences(cluster) == [(3, (2, 3))]


@pytest.mark.slow
@pytest.mark.coordsvc(heartbeat_timeout=3)
@pytest.mark.parametrize("fault", ["pause", "cut", "preempt"])
async def test_the_exit_of_a_victim_s_mate_is_no_crash(cluster, fault):
    await cluster.start(COMMAND, 4, group_size=2, env={"REACTION": "os._exit(1)"})
    async with cluster.when(3, before="end_loop", step=2):
        await getattr(cluster, fault)(3)
    await cluster.wait_until(lambda _: cluster[2].returncode == 1)
    step = (await cluster.status()).step
    await cluster.wait_until(lambda job: job.step > step + 2)
    assert cluster.rounds[-1].members == (0, 1)


@pytest.mark.slow
async def test_a_crash_after_the_group_is_back_is_a_crash(cluster):
    await cluster.start(COMMAND, 4, group_size=2, env={"FAILS_AT": "2 8"})
    async with cluster.when(3, before="end_loop", step=2):
        await cluster.kill(3, report=True)
    async with cluster.when(0, before="end_loop", step=4):
        await cluster.restart(3)
        for task in (2, 3):
            await cluster.wait_for(task, waiting_at="begin_loop")
    with pytest.raises(AssertionError, match="its own bug") as raised:
        await cluster.wait_finished()
    assert "waits last" not in str(raised.value)


async def test_sizes_that_would_split_a_group_are_refused(cluster):
    with pytest.raises(ValueError, match="num_tasks = 3 is no multiple of group_size = 2"):
        await cluster.start(COMMAND, 3, group_size=2)


@pytest.fixture
def chaos(cli, tmp_path):
    quick = ("--interval", 0.2, "--heartbeat-timeout", 3, "--join-timeout", 2, "--seed", 1)
    return lambda *flags, **variables: cli(
        "chaos", *quick, "--out", tmp_path / "out", "--json", *flags, "--", *COMMAND, **variables
    )


@pytest.mark.parametrize("reaction", [ABORTS, *slow(ENDS, "time.sleep(3600)")])
def test_a_kill_strikes_one_process_and_its_group_restarts(chaos, tmp_path, reaction):
    flags = ("-n", 4, "--group-size", 2, "--faults", "kill", "--max-faults", 1)
    report = json.loads(chaos(*flags, REACTION=reaction).succeeds())
    (fault,) = report["faults"]
    (victim,) = fault["tasks"]
    assert (fault["fired"], report["warnings"]) == (True, [])
    assert fault["rejoin_seconds"] > 0
    assert "--group-size 2" in report["repeat"]
    history = load(tmp_path / "out/history.jsonl")
    restarted = {each.task for each in history.operations if each.incarnation > 1}
    assert (history.group_size, restarted) == (2, {victim, victim ^ 1})
    assert '"groupSize":2' in (tmp_path / "out/timeline.html").read_text()


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_groups_come_through_every_kind_of_fault(chaos):
    run = chaos("-n", 6, "--group-size", 2, "--duration", 300, "--max-faults", 11, REACTION=ENDS)
    run.popen.wait(380)
    report = json.loads(run.succeeds())
    assert (report["faults_fired"], report["warnings"]) == (11, [])


@pytest.mark.slow
def test_a_failure_before_any_fault_is_told_and_not_its_mate_s(chaos):
    run = chaos("-n", 2, "--group-size", 2, "--interval", 3600, REACTION=ENDS, FAILS_AT="1 3")
    assert run.wait() == 1
    assert "task 1 exited with status 1 before any fault" in run.err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "status", "said"),
    [
        (["-n", 3, "--group-size", 2], 2, "-n 3 is no multiple of --group-size 2"),
        (["-n", 2, "--group-size", 2, "--faults", "cut-link"], 2, "two groups; give -n 4 or more"),
        (["-n", 2, "--interval", 3600], 1, "the program has groups of 2; give --group-size 2"),
    ],
)
def test_what_does_not_fit_the_groups_is_refused(chaos, flags, status, said):
    run = chaos(*flags, COORDSVC_GROUP_SIZE="2")
    assert run.wait() == status
    assert said in run.err


def test_a_rejoin_is_put_down_to_the_fault_that_caused_it():
    """A brief delay of task 0 costs nothing. Then its mate is killed, and both are back at 9 s."""
    view = RoundView(1, 0, (0, 1), (0, 1), (), (0, 1), (), None, {})
    history = History(
        group_size=2,
        operations=[
            Operation(0, 1, "begin_loop", 0, 1, OK, round=view),
            Operation(0, 2, "begin_loop", 8, 9, OK, round=replace(view, number=2, step=1)),
        ],
        faults=[Fault("delay", (0,), 2, 3, fired=True), Fault("kill", (1,), 5, 6, fired=True)],
        events=[Event(5.1, "lost", "task 1 lost", 1)],
    )
    assert [cost.rejoin for cost in figures(history).costs] == [None, 4]
