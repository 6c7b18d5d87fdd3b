"""The Flax example ends as its plain twin does, through kills."""

import re
import sys

import numpy as np
import pytest

from tests.support.harness import ROOT, eventually

EXAMPLE = ROOT / "examples" / "flax_digits"
pytestmark = [pytest.mark.slow, pytest.mark.coordsvc(patience=180), pytest.mark.timeout(600)]


def log(output):
    lines = re.findall(r"step (\d+): loss (\S+), validation loss (\S+)", output)
    return sorted(tuple(map(float, each)) for each in lines)


async def test_the_same_weights_log_and_stop(tmp_path, cluster, kill, python, cli, saved):
    plain, elastic, exported = (tmp_path / name for name in ("plain", "elastic", "exported"))
    twin = python(EXAMPLE / "plain.py", plain)
    await cluster.start([sys.executable, EXAMPLE / "elastic.py", elastic], 2)
    workers = [cluster[0], cluster[1]]

    async with cluster.when(0, arrives_at="end_loop", step=10):  # It has summed, and voted.
        await kill(0)
    async with cluster.when(1, after="begin_loop", step=25):
        await cluster.restart(0)
        workers.append(cluster[0])
        await cluster.wait_for(0, joining="copying")
    async with cluster.when(1, after="begin_loop", step=27):  # It has two steps to replay.
        await cluster.wait_for(0, waiting_at="begin_loop")
    async with cluster.when(1, after="begin_loop", step=39):  # This step evaluates and logs.
        await kill(1)
    async with cluster.when(0, after="begin_loop", step=110):
        eventually(lambda: any(elastic.glob("step-100/*/manifest.json")))
        await kill(0)
        await cluster.restart(1)
        workers.append(cluster[1])
    await cluster.wait_finished()

    members = {rnd.step: rnd.members for rnd in cluster.rounds}
    assert [members[at] for at in (9, 11, 38, 39, 105)] == [(0, 1), (1,), (0, 1), (0,), (1,)]
    np.testing.assert_allclose(
        log("".join(each.output for each in workers)), log(twin.succeeds()), atol=2e-4
    )
    cli("export", elastic, exported).succeeds()
    (step, weights), (twin_s_step, twin_s_weights) = saved(exported), saved(plain)
    assert step == twin_s_step < 1000
    assert "model/norm/var/value" in twin_s_weights
    for name, expected in twin_s_weights.items():
        np.testing.assert_allclose(weights[name], expected, atol=1e-4, err_msg=name)
    assert float(python(EXAMPLE / "predict.py", exported).succeeds().split()[-1]) > 0.85
