import pytest

from tests.support.harness import Questions


@pytest.fixture
def coordinator(coordinator):
    """The plugin's, for tests that block."""
    return Questions(coordinator.address)
