import pytest

from tests.processes.conftest import cli, python, same_start_in_any_order  # noqa: F401
from tests.stores.team import Service, Team


@pytest.fixture
def service(cli):  # noqa: F811
    """Starts `coordsvc serve` on a store, at an address that it keeps when it is restarted."""
    return lambda store, *flags: Service(cli, store, flags)


@pytest.fixture
def team(python):  # noqa: F811
    return lambda *services: Team(python, services)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "jobs.db"
