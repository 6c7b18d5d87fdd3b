"""The pytest plugin. Every test run loads it, so its fixtures import what they need themselves."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from coordsvc.testing import Cluster, Coordinator
    from coordsvc.testing._testbed import Testbed

_TIMEOUTS = ("reconnect_grace", "heartbeat_timeout", "join_timeout", "recovery_grace")
_SETTINGS = (*_TIMEOUTS, "patience", "data_links")
_PATIENCE = 60.0


def pytest_configure(config: pytest.Config) -> None:
    meaning = "for the coordinator and cluster fixtures; in seconds, but data_links is a bool"
    config.addinivalue_line("markers", f"coordsvc({', '.join(_SETTINGS)}): {meaning}")


@pytest.fixture
def coordinator(_coordsvc_testbed: "Testbed") -> "Coordinator":
    """A coordsvc coordinator for this test alone, in a process of its own."""
    from coordsvc.testing import Coordinator

    return Coordinator(_coordsvc_testbed)


@pytest.fixture
def cluster(
    _coordsvc_testbed: "Testbed",
    request: pytest.FixtureRequest,
    tmp_path_factory: pytest.TempPathFactory,
) -> Iterator["Cluster"]:
    """Starts coordsvc workers and strikes them. At teardown it checks the guarantees."""
    from coordsvc.testing import Cluster
    from coordsvc.testing._judgement import judge

    failures_before = request.session.testsfailed
    _coordsvc_testbed.rig.history.title = request.node.nodeid
    yield Cluster(_coordsvc_testbed)
    test_failed = request.session.testsfailed > failures_before
    if broken := judge(_coordsvc_testbed, test_failed, lambda: tmp_path_factory.mktemp("coordsvc")):
        pytest.fail(broken, pytrace=False)


# Apart from `coordinator`, so that a suite with a fixture of that name can still use `cluster`.
@pytest.fixture
def _coordsvc_testbed(request: pytest.FixtureRequest) -> Iterator["Testbed"]:
    from coordsvc.testing._testbed import Testbed

    settings: dict[str, Any] = {}
    for marker in request.node.iter_markers("coordsvc"):  # The closest comes first, and wins.
        settings = {**marker.kwargs, **settings}
        if marker.args or marker.kwargs.keys() - _SETTINGS:
            pytest.fail(f"pytest.mark.coordsvc takes only {'=, '.join(_SETTINGS)}=", pytrace=False)
    patience, data_links = settings.pop("patience", _PATIENCE), settings.pop("data_links", False)
    testbed = Testbed(settings, patience, data_links)
    try:
        testbed.open()
        yield testbed
    finally:
        testbed.close()
