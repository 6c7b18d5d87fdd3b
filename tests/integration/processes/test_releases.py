"""This code beside the first release's, which is taken from the repository's history."""

import io
import json
import os
import re
import subprocess
import sys
import tarfile

import pytest

from tests.integration.stores.team import lasting_address
from tests.support.harness import ROOT, Coordinator
from tests.support.marks import slow

FIRST_RELEASE = "faeeac7a2833e0c0c7c55bbd4e5ef73a03b1151c"
STEPS = 6
# Task 0 objects to one round, so that step is run twice.
WORKER = f"""
import json, coordsvc_client
seen, one_trip = [], hasattr(coordsvc_client.Round, "end")
with coordsvc_client.connect_sync() as client:
    for rnd in client.loop({STEPS}):
        ok = (client.task_id, rnd.number) != (0, 3)
        if one_trip:
            done = rnd.end(ok=ok, retry_unless_ok=True)
            assert client.task_id in client.status(brief=True).tasks
        elif not (done := client.barrier("end_loop", ok=ok)).ok:
            rnd.retry()
        seen.append([rnd.step, done.members])
    revision = client._caller.session.welcome.revision
print(json.dumps([one_trip, revision, seen]))
"""


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """The variables under which Python runs that release."""
    command = ["git", "archive", FIRST_RELEASE, "coordsvc", "client", "proto"]
    try:
        archive = subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("the first release is not in this checkout's history")
    directory = tmp_path_factory.mktemp("released")
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(directory, filter="data")
    paths = (directory, directory / "client", directory / "proto")
    return {"PYTHONPATH": os.pathsep.join(map(str, paths)), "PYTHONSAFEPATH": "1"}


@pytest.mark.parametrize(
    ("coordinator", "relay"), [("old", None), ("new", None), ("new", "old"), ("old", "new")]
)
@pytest.mark.sampled(2)
def test_old_and_new_workers_share_a_job(released, cli, script, coordinator, relay):
    code = {"old": released, "new": {}}
    listen = ("--listen", "127.0.0.1:0")
    server = Coordinator(cli("serve", *listen, "--store", "memory", **code[coordinator]))
    if relay:
        server = Coordinator(cli("relay", *listen, "--address", server.address, **code[relay]))
    ages = ["new", "new", "old"]
    workers = [
        script(WORKER, **server.variables(task, len(ages)), **code[age])
        for task, age in enumerate(ages)
    ]
    for worker, age in zip(workers, ages, strict=True):
        one_trip, revision, seen = json.loads(worker.succeeds())
        assert (one_trip, revision >= 4) == (age == "new", coordinator == "new")
        assert seen == [[step, [0, 1, 2]] for step in (0, 1, 2, 2, 3, 4, 5)]


def test_an_old_coordinator_takes_over_a_job_in_the_middle_of_an_end(
    released, cli, script, tmp_path
):
    store = ("--store", f"sqlite:{tmp_path / 'jobs.db'}")
    listen = ("--listen", lasting_address())
    server = Coordinator(cli("serve", *listen, *store))
    source = """
        import coordsvc_client
        with coordsvc_client.connect_sync() as client:
            for rnd in client.loop(3):
                if (client.task_id, rnd.step) == (1, 1):
                    input()
                print(rnd.number, rnd.end().members)
    """
    workers = [script(source, **server.variables(task, 2)) for task in range(2)]
    workers[0].expect(r"^1 ")
    server.await_task(0, waiting_at="end_loop")
    server.process.reap()
    Coordinator(cli("serve", *listen, *store, **released)).await_task(0, waiting_at="end_loop")
    workers[1].go_on()
    assert [each.succeeds() for each in workers] == ["1 (0, 1)\n2 (0, 1)\n3 (0, 1)\n"] * 2


GROUP_WORKER = """
import coordsvc_client
with coordsvc_client.connect_sync() as client:
    rnd = client.begin_loop(step=client.task_id + 5)
    print(client.group_size, client.group, client.group_rank, rnd.step, rnd.sources)
    client.barrier("end")
"""
PAIRS = {"COORDSVC_GROUP_SIZE": "2"}


def test_an_old_worker_is_refused_by_a_job_with_groups(released, serve, script):
    server = serve()
    first = script(GROUP_WORKER, **server.variables(0, 2), **PAIRS)
    server.await_task(0, waiting_at="begin_loop")
    old = script(GROUP_WORKER, **server.variables(1, 2), **PAIRS, **released)
    assert old.wait() == 1
    assert re.search("InvalidRequest: .*group_size = 1, but .*group_size = 2.*upgrade", old.err)
    assert (list(server.status().tasks), first.popen.poll()) == ([0], None)


def test_a_worker_with_groups_leaves_an_old_coordinator(released, cli, script):
    server = Coordinator(cli("serve", "--listen=127.0.0.1:0", "--store=memory", **released))
    worker = script(GROUP_WORKER, **server.variables(0, 2), **PAIRS)
    assert worker.wait() == 1
    assert re.search("InvalidRequest: .*group_size = 2.*upgrade the coordinator", worker.err)
    assert (server.status().group_size, server.task(0).state) == (1, "failed")


@pytest.mark.slow
def test_groups_pass_through_an_old_relay(released, serve, cli, script):
    above = ("--address", serve().address)
    relay = Coordinator(cli("relay", "--listen=127.0.0.1:0", *above, **released))
    workers = [script(GROUP_WORKER, **relay.variables(task, 2), **PAIRS) for task in range(2)]
    assert [each.succeeds() for each in workers] == [f"2 0 {rank} 5 (0, 1)\n" for rank in (0, 1)]


@pytest.mark.slow
def test_groups_do_not_go_on_under_an_old_coordinator_that_takes_over(
    released, cli, script, tmp_path
):
    flags = ("--listen", lasting_address(), "--store", f"sqlite:{tmp_path / 'jobs.db'}")
    server = Coordinator(cli("serve", *flags))
    worker = script(GROUP_WORKER, **server.variables(0, 2), **PAIRS)
    server.await_task(0, waiting_at="begin_loop")
    server.process.reap()
    old = Coordinator(cli("serve", *flags, **released))
    assert worker.wait() == 1
    assert "upgrade the coordinator" in worker.err
    assert old.task(0).state == "failed"


TRAINER = """
import numpy as np, coordsvc_client
from coordsvc_client.jax import train_sync

def step_fn(state, step):
    if step.index == 1 and WAITS and step.members == (0,):
        print("running", flush=True)
        WAITS.pop()()
    return state + step.sum(np.int64(len(step.shards(6))))

with coordsvc_client.connect_sync(max_tasks=2) as client:
    WAITS = [input] * (client.status().num_tasks == 1)
    print(train_sync(client, np.int64(0), step_fn, 4))
"""


@pytest.mark.jax
@pytest.mark.parametrize("together", [True, *slow(False)], ids=["at the start", "later"])
@pytest.mark.parametrize("first", ["old", *slow("new")])
def test_train_refuses_a_worker_of_another_release_and_goes_on(
    released, serve, script, first, together
):
    server, size = serve(), 1 + together
    own, other = (released, {}) if first == "old" else ({}, released)
    source = script(TRAINER, **server.variables(0, size), **own)
    if not together:
        source.expect("running")
    stranger = script(TRAINER, **server.variables(1, size), **other)
    assert stranger.wait() == 1
    said = r"InvalidRequest: the protocol of coordsvc_client\.jax is [12] here, but [12] in the job"
    assert re.search(said, stranger.err)
    if not together:
        source.go_on()
    assert source.succeeds().split()[-1] == "24"


@pytest.mark.jax
@pytest.mark.slow
def test_train_runs_under_the_first_release_s_coordinator(released, cli, script):
    server = Coordinator(cli("serve", "--listen=127.0.0.1:0", "--store=memory", **released))
    workers = [script(TRAINER, **server.variables(task, 2)) for task in range(2)]
    assert [each.succeeds() for each in workers] == ["24\n"] * 2


@pytest.mark.slow
@pytest.mark.parametrize("old", ["coordinator", "launcher"])
def test_a_launcher_and_a_coordinator_of_different_releases(released, cli, old):
    ages = [released, {}] if old == "coordinator" else [{}, released]
    server = Coordinator(cli("serve", "--listen=127.0.0.1:0", "--store=memory", **ages[0]))
    source = """if True:
        import os, time, coordsvc_client
        with coordsvc_client.connect_sync() as client:
            for rnd in client.loop(3):
                (client.task_id, client.incarnation) == (1, 1) and os._exit(1)
                time.sleep(1)
    """
    flags = ("-n2", "--min-tasks=2", "--address", server.address, "--job=job")
    launcher = cli("run", *flags, "--", sys.executable, "-c", source, **ages[1])
    launcher.succeeds()
    assert "restart 1 of 10" in launcher.err
    assert ("cannot say which workers hang" in launcher.err) == (old == "coordinator")
