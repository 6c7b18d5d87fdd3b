import pytest

from coordsvc_client.jax import train_diloco


@pytest.fixture
def team(team):
    def make(size, **sizes):
        made = team(size, **sizes)
        made.train = lambda client, state, inner_fn, steps, **options: train_diloco(
            client, *state, inner_fn, steps, **options
        )
        return made

    return make
