"""A host whose packets from its peers vanish, while it still reaches the coordinator."""

import json

import pytest

from tests.slow.namespaces.conftest import ADDRESS, NETWORK

pytestmark = [pytest.mark.jax, pytest.mark.timeout(600)]

WORKER = """
import json, logging, time, numpy as np, coordsvc_client
from coordsvc_client.jax import train_sync

logging.basicConfig()
members, paused = {}, set()

def step_fn(state, step):
    members[step.index] = step.members
    if step.rank == 0 and step.index in {2, 4} - paused:
        paused.add(step.index)
        print("at step", step.index, flush=True)
        input()
        while step.index == 4 and client.status().tasks[2].waiting_at != "begin_loop":
            time.sleep(0.05)
    return state + step.sum(np.int64(len(step.shards(8))))

with coordsvc_client.connect_sync() as client:
    final = train_sync(client, np.int64(0), step_fn, 6, max_retries=3)
print(json.dumps([int(final), list(members.values())]))
"""


def test_an_unreachable_host_gives_way_and_rejoins_when_the_network_heals(network):
    hub, hosts = network
    serve = ("serve", "--listen", ADDRESS, "--store", "memory", "--heartbeat-timeout", 120)
    hub.python("-m", "coordsvc", *serve, COORDSVC_TOKEN="a-token-for-this-test").expect("listening")
    job = {"COORDSVC_ADDRESS": ADDRESS, "COORDSVC_JOB": "job", "COORDSVC_NUM_TASKS": "4"}
    job["COORDSVC_TOKEN"] = "a-token-for-this-test"
    workers = [
        host.python("-c", WORKER, **job, COORDSVC_TASK_ID=str(task_id))
        for task_id, host in enumerate(hosts)
    ]
    others = [hosts[each] for each in (0, 1, 3)]
    workers[0].expect("at step 2")
    for host in others:
        host.ip(f"neighbour replace {NETWORK}.12 lladdr 02:00:00:00:00:99 dev eth0")
    workers[0].go_on()
    # It takes 35 s, or 65 if task 2 has just sent data: its retransmissions put off the keepalives.
    workers[0].expect("at step 4", patience=240)
    for host in others:
        host.ip(f"neighbour delete {NETWORK}.12 dev eth0")
    workers[0].go_on()

    results = [json.loads(each.succeeds().splitlines()[-1]) for each in workers]
    assert [final for final, _ in results] == [6 * 8] * 4
    assert results[0][1] == [[0, 1, 2, 3]] * 2 + [[0, 1, 3]] * 3 + [[0, 1, 2, 3]]
    assert "task 2 gives way" in workers[2].err
