"""Groups that span hosts, with a launcher on each."""

import sys

import pytest

from tests.integration.training.groups.conftest import program
from tests.slow.namespaces.conftest import ADDRESS, NETWORK

pytestmark = [pytest.mark.jax, pytest.mark.timeout(600)]
TOKEN = {"COORDSVC_TOKEN": "a-token-for-this-test"}

# Gloo listens where the host's name leads, so each host gets its address for a name.
NAMED = (
    "import os, socket, sys; os.execvp('unshare', ['unshare', '--uts', 'sh', '-c', "
    "f'hostname {sys.argv[1]} && exec \"$@\"', '-', sys.executable, *sys.argv[2:]])"
)
WORKER = """
    from jax.experimental.multihost_utils import sync_global_devices

    with connect_sync() as client, distributed(client, "gloo"):
        def step_fn(state, step):
            print("step", step.index, "of", step.members, "on", client.local_host)
            if (TASK, client.incarnation, step.index) in ((3, 1, 2), (0, 1, 6)):
                os.kill(os.getpid(), 9)
            sync_global_devices("a collective")
            while step.index in (3, 7) and not all(
                x.state == "synced" or x.waiting_at for x in client.status().tasks.values()
            ):
                time.sleep(0.1)
            return counting(state, step)

        print("final", whole(train_sync(client, zeros(), step_fn, 10)).tolist())
"""


def test_each_group_restarts_as_one_across_its_hosts(network):
    hub, hosts = network
    serve = ("serve", "--listen", ADDRESS, "--store", "memory")
    hub.python("-m", "coordsvc", *serve, **TOKEN).expect("listening")
    job = ("run", "--address", ADDRESS, "--job", "job", "--num-tasks", 4, "--group-size", 2)
    command = ("--", sys.executable, "-c", program(WORKER))
    launchers = [
        host.python(
            *("-c", NAMED, f"{NETWORK}.{10 + task}", "-m", "coordsvc"),
            *(*job, "-n", 1, "--first-task", task, *command),
            **TOKEN,
            JAX_NUM_CPU_DEVICES="2",
        )
        for task, host in enumerate(hosts)
    ]
    for task, each in enumerate(launchers):
        assert f"final {[60] * 8}" in each.succeeds()
        assert f"step 9 of (0, 2) on {NETWORK}.{10 + task}" in each.out
    assert "step 3 of (0,)" in launchers[1].out
    assert "step 7 of (2,)" in launchers[3].out
