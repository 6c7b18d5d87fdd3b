import pytest

from tests.integration.processes.conftest import cli, python, same_start_in_any_order  # noqa: F401
from tests.integration.stores.team import Service, Team
from tests.support.etcd_cluster import Etcd, require_etcd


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


@pytest.fixture(scope="session")
def etcd_cluster(tmp_path_factory):
    require_etcd()
    cluster = Etcd(tmp_path_factory.mktemp("etcd"))
    yield cluster
    cluster.close()


@pytest.fixture
def etcd(etcd_cluster):
    """Three members, all up, and a prefix that no test has used."""
    etcd_cluster.prepare()
    return etcd_cluster
