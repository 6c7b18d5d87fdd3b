from contextlib import ExitStack, closing

import pytest

from tests.support.namespace import Namespace

NETWORK = "10.213.0"
ADDRESS = f"{NETWORK}.1:8479"


@pytest.fixture
def network():
    """A hub, and four hosts on its bridge."""
    with ExitStack() as stack:
        hub = stack.enter_context(closing(Namespace()))
        hub.ip("link add name switch type bridge")
        hub.ip(f"address add {NETWORK}.1/24 dev switch")
        hub.ip("link set dev switch up")
        hosts = [stack.enter_context(closing(Namespace(hub))) for _ in range(4)]
        for number, host in enumerate(hosts):
            hub.ip(f"link add name port{number} type veth peer name eth0 netns {host.pid}")
            hub.ip(f"link set dev port{number} master switch up")
            host.ip(f"address add {NETWORK}.{10 + number}/24 dev eth0")
            host.ip("link set dev eth0 up")
        assert not any(each.ip("route show default") for each in (hub, *hosts))
        yield hub, hosts
