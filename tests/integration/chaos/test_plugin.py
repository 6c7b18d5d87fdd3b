"""The fixtures. `test_faults.py` uses their kills and pauses at every point of the loop."""

import re
import signal
import sys
import textwrap

import pytest

import coordsvc_client
from coordsvc.testing._output import Output
from tests.support.harness import ROOT, is_dead

WORKER = ROOT / "tests/integration/processes/loop_worker.py"
STEPS = 8


@pytest.fixture
def command(tmp_path):
    return [sys.executable, WORKER, tmp_path, STEPS]


def absences(cluster):
    return [(each.step, each.departed) for each in cluster.rounds if each.departed]


@pytest.mark.coordsvc(reconnect_grace=600)
async def test_points_follow_each_other_and_a_brief_cut_cannot_be_seen(cluster, command):
    await cluster.start(command, 3)
    async with cluster.when(2, arrives_at="end_loop", step=5):
        status = await cluster.status()
        assert (status.step, status.tasks[2].waiting_at) == (5, "end_loop")
        assert status.tasks[0].waiting_at is status.tasks[1].waiting_at is None
        await cluster.cut(2)
        await cluster.wait_for(2, reconnecting=True)
        await cluster.heal(2)
    async with cluster.when(2, after="end_loop"):
        assert (await cluster.status()).step == 5
    async with cluster.when(0, before="begin_loop", step=6):
        await cluster.wait_for(1, waiting_at="begin_loop")
        assert cluster.rounds[-1].step == 5
    await cluster.wait_finished()
    assert absences(cluster) == []


async def test_the_others_are_not_held_in_a_round_that_the_task_is_out_of(cluster, command):
    await cluster.start(command, 2)
    async with cluster.when(0, before="end_loop", step=2):
        await cluster.restart(1)
        await cluster.wait_for(1, waiting_at="begin_loop", incarnation=2)
    async with cluster.when(1, arrives_at="end_loop"):
        status = await cluster.status()
        assert (status.step, status.tasks[0].waiting_at) == (3, None)
    await cluster.wait_finished()


@pytest.mark.coordsvc(heartbeat_timeout=2)
async def test_a_silent_cut_is_noticed_by_the_heartbeat(cluster, command):
    await cluster.start(command, 2)
    async with cluster.when(1, before="end_loop", step=2):
        await cluster.cut(1, silent=True)
    async with cluster.when(0, before="end_loop", step=4):
        await cluster.heal(1)
        await cluster.wait_for(1, waiting_at="begin_loop", incarnation=1)
    await cluster.wait_finished()
    assert absences(cluster) == [(3, (1,))]


@pytest.mark.coordsvc(reconnect_grace=600)
async def test_a_notice_its_deadline_and_a_reported_kill(cluster, command):
    await cluster.start(command, 4)
    async with cluster.when(1, before="end_loop", step=1):
        await cluster.preempt(1)
        await cluster.wait_for(1, has_preemption_notice=True)
    async with cluster.when(2, before="end_loop", step=4):
        await cluster.kill(2, report=True)
    async with cluster.when(3, before="end_loop", step=6):
        await cluster.preempt(3, deadline=0)
        assert await cluster[3].wait() == -signal.SIGKILL
        await cluster.restart(3)
    async with cluster.when(0, before="begin_loop", step=7):
        await cluster.wait_for(3, waiting_at="begin_loop", incarnation=2)
    await cluster.wait_finished()
    assert absences(cluster) == [(3, (1,)), (5, (2,)), (7, (3,))]
    assert cluster[1].output == "preempted\n"


async def test_a_notice_by_another_signal_spares_the_worker_s_children(cluster):
    source = """
        import signal, subprocess, coordsvc_client
        loader = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
        with coordsvc_client.connect_sync(preemption_signal=signal.SIGUSR1) as client:
            client.begin_loop()
            loader.communicate()
            print("the loader gave", loader.returncode)
    """
    await cluster.start([sys.executable, "-c", textwrap.dedent(source)], 1)
    async with cluster.when(0, after="begin_loop"):
        await cluster.preempt(0)
        await cluster.wait_for(0, has_preemption_notice=True)
    assert (await cluster[0].expect("the loader gave (.*)"))[1] == "0"


async def test_the_coordinator_restarts_under_a_waiting_task(coordinator, cluster, command):
    await cluster.start(command, 2)
    async with cluster.when(1, arrives_at="end_loop", step=3):
        await coordinator.kill()
        assert await cluster.status() is None
        await coordinator.restart()
    await cluster.wait_finished()
    assert (await coordinator.status(cluster.job)).round == STEPS + 1
    assert absences(cluster) == []


async def test_the_coordinator_alone_serves_clients_in_the_test(coordinator):
    async with coordsvc_client.connect(coordinator.address, job="a", task_id=0, num_tasks=1) as us:
        assert (await us.begin_loop()).members == (0,)
        assert (await coordinator.status("a")).state == "running"
    assert await coordinator.status("b") is None


async def test_a_test_that_cannot_mean_what_it_says_is_told_so(cluster, command):
    with pytest.raises(TypeError, match="must be a list"):
        await cluster.start("python train.py", 1)
    await cluster.start(command, 1)
    hold = cluster.when(0, before="end_loop", step=4)
    with pytest.raises(AssertionError, match="does not wait there"):
        async with cluster.when(0, arrives_at="end_loop", step=1):
            pass
    with pytest.raises(AssertionError, match=r"too late .* check the barrier's name"):
        async with cluster.when(0, before="misspelt", step=2):
            pass
    with pytest.raises(TypeError, match="has no status; choose from state"):
        await cluster.wait_for(0, status="lost")
    with pytest.raises(LookupError, match="task 1 has not been started"):
        await cluster.kill(1)
    with pytest.raises(RuntimeError, match=r"mark the test with .*data_links=True"):
        await cluster.cut_links(0)
    async with hold:
        await cluster.kill(0)
    with pytest.raises(AssertionError, match="has exited already"):
        await cluster.kill(0)


async def test_a_crash_ends_a_wait_and_shows_its_output(cluster):
    await cluster.start([sys.executable, "-c", "1 / 0"], 1)
    with pytest.raises(AssertionError, match=r"(?s)task 0 exited with status 1.*ZeroDivisionError"):
        await cluster.wait_finished()


async def test_a_forked_child_hides_no_death_and_values_stay_out_of_the_history(
    cluster,
):
    source = """
        import os, time, coordsvc_client
        with coordsvc_client.connect_sync(metadata=b"secret") as client:
            client.kv.set("key", b"secret")
            client.begin_loop()
            if not os.fork():
                time.sleep(600)
            client.barrier("end", payload=b"secret")
        print("left")
        time.sleep(600)
    """
    await cluster.start([sys.executable, "-W", "ignore", "-c", textwrap.dedent(source)], 1)
    await cluster[0].expect("left")
    history = cluster._rig.history
    await cluster.wait_until(lambda _: history.operations[-1].kind == "exit")
    assert "SetKey key" in repr(history)
    assert "secret" not in repr(history)


def test_lines_that_come_between_a_test_s_phases_are_captured(capfd):
    output = Output()
    with capfd.disabled():
        output.write(2, b"late \xff\n")
    assert capfd.readouterr().err == "late \\xff\n"


def test_in_a_user_s_own_suite(python, tmp_path):
    """In pytest-asyncio's strict mode, and beside a `coordinator` fixture that is not ours."""
    (tmp_path / "test_mine.py").write_text(
        textwrap.dedent(f"""
        import sys, pytest

        pytestmark = pytest.mark.asyncio
        COMMAND = [sys.executable, {str(WORKER)!r}, {str(tmp_path)!r}, 1000000]

        @pytest.fixture
        def coordinator():
            raise NotImplementedError

        async def test_unrelated():
            print("loaded", [name for name in sys.modules if name.startswith(("coordsvc", "grpc"))])

        async def test_leaves_a_mess(cluster):
            await cluster.start(COMMAND, 2)
            async with cluster.when(0, after="end_loop", step=1):
                await cluster.pause(0)
                print("pids", cluster[0].pid, cluster[1].pid)
                assert False, "its own failure"

        async def test_breaks_a_guarantee(cluster):
            await cluster.start(COMMAND, 2)
            await cluster.wait_until(lambda job: job.round > 3)
            passed = next(each for each in cluster._rig.history.operations if each.release)
            passed.ok = False

        @pytest.mark.coordsvc(data_links=True)
        async def test_cuts_links_that_nothing_uses(cluster):
            await cluster.start(COMMAND, 1)
            await cluster.cut_links(0)

        async def test_has_a_bug_in_the_background(cluster):
            cluster._testbed.call(lambda: 1 / 0)

        @pytest.mark.coordsvc(heartbeat=1)
        async def test_misspells_a_setting(cluster):
            pass
        """)
    )
    flags = ("-s", "-p", "no:cacheprovider", "--strict-markers", "--basetemp", tmp_path / "tmp")
    run = python("-m", "pytest", "--rootdir", tmp_path, "-c", "/dev/null", *flags, tmp_path)
    assert run.wait() == 1
    assert "1 failed, 4 passed, 4 errors" in run.out
    assert "The fault cut-peers task 0 met no traffic" in run.out
    assert re.search("ERROR .*test_has_a_bug_in_the_background", run.out)
    assert "loaded ['coordsvc', 'coordsvc.pytest_plugin']" in run.out
    assert all(map(is_dead, re.search(r"pids (\d+) (\d+)", run.out).groups()))
    assert "FAILED: the run broke no-early-release" in run.out
    assert "pytest.mark.coordsvc takes only reconnect_grace=, heartbeat_timeout=" in run.out
    assert len(list(tmp_path.glob("tmp/coordsvc?/timeline.html"))) == 3
