import pytest

from tests.integration.access.conftest import pki
from tests.integration.processes.conftest import cli, python, same_start_in_any_order
from tests.integration.xla.stock import JaxCoordinator, Puppet, serve_arguments

__all__ = ["cli", "pki", "python", "same_start_in_any_order"]


@pytest.fixture
def serve(cli):
    return lambda *arguments, **options: JaxCoordinator(
        cli(*serve_arguments(*arguments, **options))
    )


@pytest.fixture
def puppets():
    started = []

    def start(count):
        started.extend(Puppet() for _ in range(count))
        return started[-count:]

    yield start
    for each in reversed(started):
        each.reap()
