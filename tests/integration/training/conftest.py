import os
import sys
from contextlib import closing

import jax
import pytest

from tests.integration.training.network import Network
from tests.integration.training.team import Team


def pytest_configure(config):
    if not config.getoption("accelerator"):
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", int(os.environ.get("JAX_NUM_CPU_DEVICES", "4")))
    elif jax.default_backend() == "cpu":
        raise pytest.UsageError(
            "JAX sees no GPU or TPU. Install its plugin for your accelerator, as with "
            f"`{sys.executable} -m pip install 'jax[cuda13]'`, and leave JAX_PLATFORMS unset."
        )


@pytest.fixture
async def team(shared, request):
    """Makes jobs whose workers run in this process, on real sockets."""
    teams = []

    def make(size, **sizes):
        job = f"{request.node.name}-{len(teams)}"
        teams.append(Team(shared, job, {"num_tasks": size, **sizes}))
        return teams[-1]

    yield make
    for each in teams:
        await each.stop()


@pytest.fixture
def network(monkeypatch):
    with closing(Network(monkeypatch)) as made:
        yield made
