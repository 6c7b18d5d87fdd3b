"""The example of DiLoCo learns, through the kill of a worker."""

import re
import sys

import pytest

from tests.support.harness import ROOT

EXAMPLE = ROOT / "examples" / "diloco"
pytestmark = [pytest.mark.jax, pytest.mark.coordsvc(patience=150)]


async def test_it_learns_through_a_kill(tmp_path, cluster, kill):
    await cluster.start([sys.executable, EXAMPLE / "train.py", tmp_path / "saved", 200], 2)
    async with cluster.when(0, after="begin_loop", step=100):
        await kill(0)
    await cluster.wait_finished()

    assert (cluster.rounds[0].members, cluster.rounds[-1].members) == ((0, 1), (1,))
    assert "step 150: loss" in cluster[1].output
    # Guessing gives 5.5, and the frequencies of bytes alone give 3.5.
    assert float(re.search(r"held-out loss (\S+)", cluster[1].output)[1]) < 3
