import os
from pathlib import Path

import pytest

_FOREIGN = ("COORDSVC_", "SLURM_", "OMPI_", "PMIX_", "TORCHELASTIC_", "JOB_COMPLETION_INDEX")
_SLOW = Path(__file__).with_name("slow")


def pytest_addoption(parser):
    parser.addoption(
        "--accelerator",
        action="store_true",
        help="run the training tests' workers on JAX's GPUs or TPUs, and not on the CPU",
    )


def pytest_itemcollected(item):
    if item.path.is_relative_to(_SLOW):
        item.add_marker("slow")
    if (sampled := item.get_closest_marker("sampled")) and any(
        index % sampled.args[0] for index in item.callspec.indices.values()
    ):
        item.add_marker("slow")


@pytest.fixture(autouse=True)
def no_cluster(monkeypatch):
    """The tests must not find, or join, a real job from the environment that they run in."""
    for name in list(os.environ):
        if name.startswith(_FOREIGN) or name in ("RANK", "WORLD_SIZE"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
