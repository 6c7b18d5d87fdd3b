"""Whole JAX programs under `coordsvc run --jax`."""

import re
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from tests.support.credentials import flags

pytestmark = pytest.mark.jax

PROGRAM = Path(__file__).with_name("program.py")
RAISES_ONCE = """
import os, pathlib, sys
import jax
# So a bare initialize() reads the same variables, and looks no further.
assert jax._src.clusters.ClusterEnv._cluster_types[0].name == "ompi"
jax.distributed.initialize(cluster_detection_method="ompi")
if not (mark := pathlib.Path(sys.argv[1])).exists():
    mark.touch()
    raise RuntimeError("the first run fails")
"""


@pytest.fixture
def run(cli):
    def start(workers, *arguments):
        command = ("run", "-n", workers, "--jax", "--max-restarts", 1, "--", sys.executable)
        return cli(*command, *arguments, JAX_NUM_CPU_DEVICES="1")

    return start


def test_collectives_a_checkpoint_a_preemption_and_a_clean_exit(run, tmp_path):
    launcher = run(2, PROGRAM, "train", tmp_path)
    out = launcher.succeeds()
    for task_id in (0, 1):
        assert f"[task {task_id}] psum [3.]" in out
        assert f"[task {task_id}] restored [1. 2.]" in out
        assert f"task {task_id} left, done" in launcher.err
    first, second = map(int, re.findall(r"stopping at step (\d+)", out))
    assert first == second > 3
    assert "restart" not in launcher.err


@pytest.mark.slow
def test_live_devices_when_process_0_is_killed_and_restarts(run, tmp_path):
    launcher = run(2, PROGRAM, "outlive_process_0", tmp_path)
    out = launcher.succeeds()
    assert "task 0 killed by SIGKILL; restart 1" in launcher.err
    assert "[task 1] at first [0, 1]\n[task 1] then None, and then [1]\n" in re.sub(
        r"(?m)^\[task 0\].*\n", "", out
    )
    assert "[task 0] back among [0, 1]" in out
    assert "task 1 joined as incarnation 2" not in launcher.err


@pytest.mark.slow
def test_an_exception_is_not_done_though_jax_shuts_down_after_it(run, tmp_path):
    launcher = run(1, "-c", RAISES_ONCE, tmp_path / "mark")
    launcher.succeeds()
    assert "RuntimeError: the first run fails" in launcher.err
    assert "task 0 exited with status 1; restart 1" in launcher.err


def test_mutual_tls_from_the_launchers_flags(cli, pki):
    if tuple(map(int, version("jax").split(".")[:2])) < (0, 12):
        pytest.skip("this JAX has no TLS")
    source = (
        "import jax; jax.distributed.initialize("
        "cluster_detection_method='ompi', verify_secure_credentials=True)"
    )
    launcher = cli("run", "-n", 1, "--jax", *flags(pki.good), "--", sys.executable, "-c", source)
    launcher.succeeds()
    assert "task 0 left, done" in launcher.err
