import jax.numpy as jnp
import numpy as np
import optax
import pytest

from coordsvc_client.jax._diloco.codecs import CODECS, ROW
from coordsvc_client.jax._mesh.links import Link
from tests.integration.training.diloco.support import by_the_rule, descend, distance, run
from tests.integration.training.team import bits


@pytest.mark.parametrize(("compress", "error"), [("bfloat16", 0.02), ("int8", 0.05)])
async def test_members_agree_to_the_bit_and_are_near_the_rule(team, compress, error):
    rule = {"sync_every": 4, "fragments": 2, "delay": 1}
    first, *others = await run(team(3), descend, 16, compress=compress, **rule)
    assert all(bits(each) == bits(first) for each in others)
    assert 1e-5 < distance(first, by_the_rule(3, 16, **rule)) < error


@pytest.mark.parametrize("workers", [1, 3])
async def test_what_rounding_loses_is_carried_into_later_deltas(team, workers):
    """Each window's small moves round to nothing beside the large one."""
    moves = jnp.full(4 * ROW, 0.001).at[::ROW].set(1)
    final, *_ = await run(
        team(workers),
        lambda params, local_state, step: (params + moves, local_state),
        50,
        lambda: (jnp.zeros_like(moves), None),
        sync_every=1,
        compress="int8",
        outer_optimizer=optax.sgd(1.0),
    )
    np.testing.assert_allclose(final, 50 * moves, atol=1 / 127)


async def test_what_is_sent(team, monkeypatch):
    """Members that start with the same parameters copy nothing."""
    send_some, sent = Link.send_some, []

    def counting(link, data):
        sent.append(send_some(link, data))
        return sent[-1]

    def inner_fn(params, local_state, step):
        return params + 1, local_state

    monkeypatch.setattr(Link, "send_some", counting)
    for compress, share in [(None, 1), ("bfloat16", 0.5), ("int8", 0.254)]:
        options = {"sync_every": 1, "compress": compress}
        sent.clear()
        await run(team(3), inner_fn, 8, lambda: (jnp.zeros(300_000), jnp.ones(10**6)), **options)
        # In a ring of three, each sends two thirds of the data twice.
        assert sum(sent) / 8 == pytest.approx(3 * 4 / 3 * 1_200_000 * share, rel=0.03)


@pytest.mark.parametrize("compress", CODECS)
def test_a_codec_keeps_zeros_tiny_values_and_what_is_not_finite(compress):
    values = np.zeros((5, ROW), np.float32)
    values[1:, 0] = [1e-42, -3e38, np.nan, np.inf]
    with np.errstate(all="ignore"):
        decoded = CODECS[compress].decode(CODECS[compress].encode(values))
    np.testing.assert_allclose(decoded[:3], values[:3], rtol=0.01, atol=1e-38)
    assert not np.isfinite(decoded[3:, 0]).any()
