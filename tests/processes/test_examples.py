"""The demo and the examples, with real JAX."""

import json
import re
import signal
import sys

import pytest

from tests.processes.harness import ROOT, eventually

pytestmark = pytest.mark.jax

TRUE_WEIGHTS = pytest.approx([2, -3, 0.5], abs=0.01)
PARAMETER_SERVER = ROOT / "examples" / "parameter_server.py"


def weights(output):
    return json.loads(re.search(r"weights: (.*)", output)[1])


def test_the_demo_on_a_terminal(script):
    demo = script(
        """
        import os, pty, sys
        status = pty.spawn([sys.executable, "-m", "coordsvc", "demo"])
        sys.exit(os.waitstatus_to_exitcode(status))
        """,
        TERM="xterm",
    )
    screen = demo.succeeds()
    assert "task 0 lost: killed by SIGKILL" in screen
    assert "step 60: running it again, on workers (1, 2, 3)" in screen
    assert re.search(r"worker 0 +restarting.*\n.*worker 1 +training +shards 0-3", screen)
    assert re.search(r"\[task 0\] step \d+: rejoined at begin_loop, as incarnation 2", screen)
    assert re.search(r"worker 0 +training +shards 0-2 +incarnation 2", screen)
    assert "all 4 workers end with the same weights" in screen
    assert float(re.search(r"test accuracy (\S+)", screen)[1]) >= 0.95


@pytest.mark.parametrize("example", ["train_loop.py", "train_loop_blocking.py"])
def test_the_loop_through_a_preemption_and_a_latecomer(coordinator, python, tmp_path, example):
    def start(task_id):
        variables = coordinator.variables(task_id, 2) | {"COORDSVC_MIN_TASKS": "2"}
        return python(ROOT / "examples" / example, tmp_path, 1500, **variables)

    first, second = start(0), start(1)
    coordinator.await_task(1, state="synced")
    second.signal(signal.SIGTERM)
    assert second.wait() == 1
    assert second.err == "preempted: exiting with a failure, to be restarted\n"
    assert weights(start(1).succeeds()) == weights(first.succeeds()) == TRUE_WEIGHTS
    assert start(1).succeeds() == "the others have finished the job\n"


def test_the_parameter_server(coordinator, python, cli):
    server = python(PARAMETER_SERVER, "server", **coordinator.variables())
    flags = ("-n", 2, "--address", coordinator.address, "--job", "job")
    cli("run", *flags, "--", sys.executable, PARAMETER_SERVER, "worker").succeeds()
    assert weights(server.succeeds()) == TRUE_WEIGHTS


def test_the_job_fails_with_its_parameter_server(coordinator, python):
    server = python(PARAMETER_SERVER, "server", **coordinator.variables())
    eventually(coordinator.status)
    server.signal(signal.SIGKILL)
    eventually(lambda: coordinator.status().state == "failed")
    worker = python(PARAMETER_SERVER, "worker", **coordinator.variables())
    assert worker.wait() == 1
    assert "observer 1 is not recoverable" in worker.err
