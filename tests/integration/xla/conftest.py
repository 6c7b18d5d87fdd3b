import pytest

from tests.integration.xla.stock import JaxCoordinator, Puppet, serve_arguments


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
