"""The demo and the examples, with real JAX."""

import json
import re
import signal
import sys

import pytest

from coordsvc.demo import STEPS
from tests.support.harness import ROOT, eventually

pytestmark = pytest.mark.jax

TRUE_WEIGHTS = pytest.approx([2, -3, 0.5], abs=0.01)
PARAMETER_SERVER = ROOT / "examples" / "parameter_server.py"


def weights(output):
    return json.loads(re.search(r"weights: (.*)", output)[1])


@pytest.mark.timeout(600)
def test_the_demo_on_a_terminal(script, tmp_path):
    demo = script(
        """
        import os, pty, sys
        flags = ["--timeline", os.environ["TIMELINE"]]
        status = pty.spawn([sys.executable, "-m", "coordsvc", "demo", *flags])
        sys.exit(os.waitstatus_to_exitcode(status))
        """,
        TERM="xterm",
        TIMELINE=str(tmp_path / "demo.html"),
    )
    # On a busy machine the whole run outlasts one wait, so wait for each part of it.
    for reached in range(0, STEPS, 50):
        demo.expect(rf"step ({'|'.join(map(str, range(reached, reached + 50)))})/")
    screen = demo.succeeds()
    assert "task 0 lost: killed by SIGKILL" in screen
    assert "step 60: running it again, on workers (1, 2, 3)" in screen
    assert re.search(r"worker 0 +restarting.*\n.*worker 1 +training +shards 0-3", screen)
    assert re.search(r"\[task 0\] step \d+: rejoined at begin_loop, as incarnation 2", screen)
    assert re.search(r"worker 0 +training +shards 0-2 +incarnation 2", screen)
    assert "all 4 workers end with the same weights" in screen
    assert float(re.search(r"test accuracy (\S+)", screen)[1]) >= 0.95
    assert "tasks 0-3; task 0 joined" in (tmp_path / "demo.html").read_text()


@pytest.mark.parametrize("example", ["train_loop.py", "train_loop_blocking.py"])
@pytest.mark.slow
async def test_the_loop_through_a_preemption_and_a_latecomer(cluster, tmp_path, example):
    await cluster.start([sys.executable, ROOT / "examples" / example, tmp_path], 2, min_tasks=2)
    async with cluster.when(1, before="end_loop", step=20):
        await cluster.preempt(1)
    assert await cluster[1].wait() == 1
    assert cluster[1].output == "preempted: exiting with a failure, to be restarted\n"
    await cluster.restart(1)
    await cluster.wait_finished()
    assert [each.step for each in cluster.rounds if each.preempted] == [21]
    assert weights(cluster[1].output) == weights(cluster[0].output) == TRUE_WEIGHTS
    await cluster.restart(1)
    assert await cluster[1].wait() == 0
    assert cluster[1].output == "the others have finished the job\n"


@pytest.mark.slow
async def test_the_parameter_server(coordinator, cluster, python):
    server = python(PARAMETER_SERVER, "server", **coordinator.variables())
    await cluster.start([sys.executable, PARAMETER_SERVER, "worker"], 2)
    await cluster.wait_finished()
    assert weights(server.succeeds()) == TRUE_WEIGHTS


@pytest.mark.slow
def test_the_job_fails_with_its_parameter_server(coordinator, python):
    server = python(PARAMETER_SERVER, "server", **coordinator.variables())
    eventually(coordinator.status)
    server.signal(signal.SIGKILL)
    eventually(lambda: coordinator.status().state == "failed")
    worker = python(PARAMETER_SERVER, "worker", **coordinator.variables())
    assert worker.wait() == 1
    assert "observer 1 is not recoverable" in worker.err


@pytest.mark.slow
def test_the_manual_s_pytest_example(python, tmp_path, monkeypatch):
    source = re.search(
        r"```python\n(.*?)```", (ROOT / "docs/guides/testing.md").read_text(), re.DOTALL
    )[1]
    (tmp_path / "test_example.py").write_text(source)
    monkeypatch.chdir(ROOT)
    flags = ("-p", "no:cacheprovider", "-c", "/dev/null", "--basetemp", tmp_path / "tmp")
    assert "1 passed" in python("-m", "pytest", *flags, tmp_path).succeeds()
