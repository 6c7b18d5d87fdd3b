"""The FSDP example, in groups of two processes with two devices each, ends as one process does."""

import os
import re
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from tests.support.harness import ROOT

EXAMPLE = ROOT / "examples" / "fsdp"
UNDER_FIRE = Path(__file__).with_name("fsdp_under_fire.py")
pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.fixture
def agrees(tmp_path, python, cli, saved):
    def check(steps):
        twin = python(EXAMPLE / "plain.py", tmp_path / "plain", steps)
        losses = [*map(float, re.findall(r"loss (\S+)", twin.succeeds()))]
        assert losses[-1] < losses[0] - 1
        cli("export", tmp_path / "elastic", tmp_path / "exported").succeeds()
        (step, ours), (_, theirs) = saved(tmp_path / "exported"), saved(tmp_path / "plain")
        assert (step, ours.keys()) == (steps, theirs.keys())
        print("they differ by", max(np.abs(ours[name] - theirs[name]).max() for name in ours))
        for name, expected in theirs.items():
            np.testing.assert_allclose(ours[name], expected, rtol=0, atol=1e-5, err_msg=name)

    return check


def show_stacks_of_workers(launcher):
    """In the output of a job that hangs."""
    for children in Path(f"/proc/{launcher.popen.pid}/task").glob("*/children"):
        for pid in children.read_text().split():
            os.kill(int(pid), signal.SIGURG)
            time.sleep(1)


@pytest.fixture
def run(tmp_path, cli):
    def run(program, steps, *flags, devices=2):
        command = ("--", sys.executable, program, tmp_path / "elastic", steps)
        variables = {"JAX_NUM_CPU_DEVICES": str(devices), "HOME_OF_THE_TEST": str(tmp_path)}
        launcher = cli("run", *flags, *command, **variables)
        try:
            launcher.popen.wait(800)
        finally:
            show_stacks_of_workers(launcher)
        return launcher.succeeds() + launcher.err

    return run


@pytest.mark.parametrize(("number", "groups"), [("SIGKILL", 3), ("SIGSTOP", 2)])
def test_a_fault_in_each_process_at_each_point(tmp_path, run, agrees, number, groups):
    points = ("collective", "sum", "step", "copy", "save")  # Each copy follows a death.
    faults = [f"{number} {point} {rank}" for rank in (0, 1) for point in points]
    for name in ("armed", "fired"):
        (tmp_path / name).mkdir()
    for turn, fault in enumerate(faults):
        (tmp_path / "armed" / f"{turn} {fault}").touch()
    log = run(UNDER_FIRE, 70, "-n", 2 * groups, "--group-size", 2, "--heartbeat-timeout", 4)
    fired = sorted(each.name.split() for each in (tmp_path / "fired").iterdir())
    assert [" ".join(each[1:4]) for each in fired] == faults
    assert "rolled back" not in log
    assert log.count("starts with") == 1, "the job never went cold"
    assert log.count("rejoined at begin_loop") >= len(faults)
    agrees(70)


def test_its_checkpoint_resumes_in_groups_of_one_and_of_four(run, agrees):
    assert "step 0: loss" in run(EXAMPLE / "elastic.py", 10, "-n", 4, "--group-size", 2)
    for steps, size, devices in ((20, 1, 2), (30, 4, 1), (40, 2, 2)):
        log = run(EXAMPLE / "elastic.py", steps, "-n", size, "--group-size", size, devices=devices)
        assert re.findall(r"step (\d+): loss", log) == [str(steps - 10)]
    agrees(40)
