"""Fine-tuning distilgpt2 ends with its plain twin's bits, through kills. It downloads the model."""

import re
import sys

import numpy as np
import pytest

from tests.support.harness import ROOT

EXAMPLE = ROOT / "examples" / "gpt2"
STEPS = 7
pytestmark = [pytest.mark.slow, pytest.mark.coordsvc(patience=300), pytest.mark.timeout(900)]


def test_the_model_has_the_loss_that_transformers_gives(script):
    """3.94975 is from GPT2LMHeadModel of transformers 5.27, in float32."""
    program = """
        import jax, model
        text = (
            "When one of the workers is killed, the others keep training without it, and it joins "
            "them again as soon as it has restarted."
        )
        print(jax.jit(model.loss)(model.pretrained("float32"), model.tokenize(text)[None]))
    """
    loss = float(script(program, PYTHONPATH=str(EXAMPLE)).succeeds())
    assert loss == pytest.approx(3.94975, abs=1e-3)


async def test_the_same_bits(tmp_path, cluster, kill, python, cli, saved):
    """A sum of two shards is the same in either order, so not even rounding differs."""
    plain, elastic, exported = (tmp_path / name for name in ("plain", "elastic", "exported"))
    twin = python(EXAMPLE / "plain.py", plain, STEPS)
    twin.popen.wait(600)
    losses = re.findall(r"loss (\S+)", twin.succeeds())
    assert len(losses) == STEPS
    assert all(2 < float(each) < 6 for each in losses)  # Guessing would give 10.8.

    await cluster.start([sys.executable, EXAMPLE / "elastic.py", elastic, STEPS], 2)
    async with cluster.when(0, after="begin_loop", step=1):
        await kill(0)
    async with cluster.when(1, after="begin_loop", step=2):
        await cluster.restart(0)
        await cluster.wait_for(0, joining="copying")
    async with cluster.when(1, after="begin_loop", step=4):  # It has two steps to replay.
        await cluster.wait_for(0, waiting_at="begin_loop")
    # Between the commit and the update. Only the joiner's copy of the state is left.
    async with cluster.when(1, after="end_loop", step=5):
        await kill(1)
    await cluster.wait_finished()
    members = {rnd.step: rnd.members for rnd in cluster.rounds if rnd.step < STEPS}
    assert list(members.values()) == [(0, 1), *[(1,)] * 4, (0, 1), (0,)]
    assert "falls back" not in cluster[0].output

    cli("export", elastic, exported).succeeds()
    (step, state), (_, twin_s_state) = saved(exported), saved(plain)
    assert (step, state.keys()) == (STEPS, twin_s_state.keys())
    assert state["params/wte.weight"].dtype.name == "bfloat16"
    assert [name for name in state if not np.array_equal(state[name], twin_s_state[name])] == []
