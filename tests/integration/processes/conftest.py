import signal
import textwrap

import pytest

from coordsvc_proto.net.channel import start_grpc
from tests.support.harness import Coordinator, Process, Proxy, Questions


@pytest.fixture(scope="session", autouse=True)
def same_start_in_any_order():
    start_grpc()
    # A shell ignores SIGINT in what it runs in the background, and children would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def python():
    """Starts Python with these arguments and variables. The test's end kills what is left."""
    started = []

    def start(*arguments, **environment):
        started.append(Process(arguments, environment))
        return started[-1]

    yield start
    for process in reversed(started):
        process.reap()


@pytest.fixture
def script(python):
    return lambda source, **environment: python("-c", textwrap.dedent(source), **environment)


@pytest.fixture
def cli(python):
    return lambda *arguments, **environment: python("-m", "coordsvc", *arguments, **environment)


@pytest.fixture
def serve(cli):
    return lambda *flags, listen="127.0.0.1:0": Coordinator(
        cli("serve", "--listen", listen, "--store", "memory", *flags)
    )


@pytest.fixture
def coordinator(coordinator):
    """The plugin's, for tests that block."""
    return Questions(coordinator.address)


@pytest.fixture
def proxy():
    opened = []

    def start(target):
        opened.append(Proxy(target))
        return opened[-1]

    yield start
    for each in opened:
        each.close()


@pytest.fixture(scope="module")
def shared():
    """One coordinator for a module's small tests, each of which names its own job."""
    process = Process(
        ["-m", "coordsvc", "serve", "--listen", "127.0.0.1:0", "--store", "memory"], {}
    )
    yield Coordinator(process)
    process.reap()
