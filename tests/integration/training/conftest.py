import os

import jax
import pytest

from tests.integration.training.team import Team

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", int(os.environ.get("JAX_NUM_CPU_DEVICES", "4")))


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
