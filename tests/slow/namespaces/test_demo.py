"""The demo's training with each worker on a host of its own, and the coordinator on a fifth."""

import json
import os
import secrets
import signal
import sys
from contextlib import ExitStack, closing

import pytest

from coordsvc import demo
from tests.support.namespace import Namespace

pytestmark = [pytest.mark.jax, pytest.mark.timeout(600)]

NETWORK = "10.213.0"
ADDRESS = f"{NETWORK}.1:8479"
OBSERVER = """
import json, coordsvc_client
from coordsvc import demo

try:
    coordsvc_client.connect_sync(observer=True, token="wrong").__enter__()
except coordsvc_client.AccessDenied:
    print("a wrong token is refused")
with coordsvc_client.connect_sync(observer=True) as client:
    client.kv.get(demo.MID_STEP)
    print("in mid-step")
    client.wait_finished()
    input()
    print(json.dumps({key: value.decode("latin-1") for key, value in client.kv.list("").items()}))
"""


@pytest.fixture
def network():
    """A hub, and the hosts on its bridge."""
    with ExitStack() as stack:
        hub = stack.enter_context(closing(Namespace()))
        hub.ip("link add name switch type bridge")
        hub.ip(f"address add {NETWORK}.1/24 dev switch")
        hub.ip("link set dev switch up")
        hosts = [stack.enter_context(closing(Namespace(hub))) for _ in range(demo.WORKERS)]
        for number, host in enumerate(hosts):
            hub.ip(f"link add name port{number} type veth peer name eth0 netns {host.pid}")
            hub.ip(f"link set dev port{number} master switch up")
            host.ip(f"address add {NETWORK}.{10 + number}/24 dev eth0")
            host.ip("link set dev eth0 up")
        assert not any(each.ip("route show default") for each in (hub, *hosts))
        yield hub, hosts


def test_the_demo_trains_across_hosts_through_a_kill(network):
    hub, hosts = network
    token = {"COORDSVC_TOKEN": secrets.token_hex(16)}
    serve = ("serve", "--listen", ADDRESS, "--store", "memory", "--heartbeat-timeout", 120)
    hub.python("-m", "coordsvc", *serve, **token).expect("listening on")
    observer = hub.python("-c", OBSERVER, COORDSVC_ADDRESS=ADDRESS, COORDSVC_JOB="digits", **token)
    # With --min-tasks, the others could not finish before the victim is back, however slow it is.
    job = ("--address", ADDRESS, "--job", "digits", "--num-tasks", demo.WORKERS)
    launchers = [
        host.python(
            *("-m", "coordsvc", "run", "-n", 1, "--first-task", task_id, *job),
            *("--min-tasks", demo.WORKERS, "--", sys.executable, "-m", "coordsvc.demo.worker"),
            **token,
        )
        for task_id, host in enumerate(hosts)
    ]
    observer.expect("a wrong token is refused")
    observer.expect("in mid-step")
    home, launcher = hosts[demo.VICTIM], launchers[demo.VICTIM]
    (victim,) = [
        pid for pid, line in home.processes().items() if "demo" in line and pid != launcher.pid
    ]
    os.kill(victim, signal.SIGKILL)

    for each in launchers:
        each.succeeds()
    assert f"task {demo.VICTIM} killed by SIGKILL; restart 1" in launcher.err
    observer.go_on()
    seen = json.loads(observer.succeeds().splitlines()[-1])
    assert int(seen[demo.REJOINED]) == demo.KILL_STEP
    assert len({seen[f"{demo.WEIGHTS}{task_id}"] for task_id in range(demo.WORKERS)}) == 1
    assert float(seen[demo.ACCURACY]) >= demo.TARGET_ACCURACY
    for host in hosts:
        assert host.processes() == {}
        (link,) = json.loads(host.ip("-json -statistics link show dev eth0"))
        # The coordinator's traffic is far less than this, so the gradients crossed the bridge.
        assert link["stats64"]["tx"]["bytes"] > demo.STEPS * 20_000
