"""Fixtures that start real processes, for all the folders here."""

import signal
import textwrap

import grpc
import pytest

from coordsvc_proto.net.channel import start_grpc
from tests.integration.stores.team import Service, Team
from tests.support.credentials import TOKEN, issue_certificates
from tests.support.etcd_cluster import Etcd, require_etcd
from tests.support.harness import Coordinator, Process, Proxy
from tests.support.raw_stream import Stream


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


@pytest.fixture
def open_stream():
    opened = []

    def start(coordinator):
        options = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
        channel = grpc.insecure_channel(coordinator.address, options)
        opened.append((channel, Stream(channel)))
        return opened[-1][1]

    yield start
    for channel, stream in opened:
        stream.send_bytes(None)
        channel.close()


@pytest.fixture(scope="session")
def pki(tmp_path_factory):
    return issue_certificates(tmp_path_factory.mktemp("pki"))


@pytest.fixture
def token_file(tmp_path):
    (path := tmp_path / "token").write_text(TOKEN + "\n")
    return path


@pytest.fixture
def service(cli):
    """Starts `coordsvc serve` on a store, at an address that it keeps when it is restarted."""
    return lambda store, *flags: Service(cli, store, flags)


@pytest.fixture
def team(python):
    return lambda *services: Team(python, services)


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
