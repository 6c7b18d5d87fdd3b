import os

import pytest

_FOREIGN = ("COORDSVC_", "SLURM_", "OMPI_", "PMIX_", "TORCHELASTIC_", "JOB_COMPLETION_INDEX")


@pytest.fixture(autouse=True)
def no_cluster(monkeypatch):
    """The tests must not find, or join, a real job from the environment that they run in."""
    for name in list(os.environ):
        if name.startswith(_FOREIGN) or name in ("RANK", "WORLD_SIZE"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
