"""`coordsvc run --ray` on a real Ray head. tests/slow/ray/ has a whole cluster."""

import sys

import pytest

from tests.support.ray_cluster import ray_cluster

FAILS_ONCE = """
import os, signal, coordsvc_client
with coordsvc_client.connect_sync() as client:
    if client.incarnation == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    print("incarnation", client.incarnation, "is in round", client.begin_loop().number)
"""


def test_a_killed_worker_is_restarted_in_a_new_actor():
    with ray_cluster(nodes=0) as ray:
        launcher = ray.run("-n", 1, "--", sys.executable, "-c", FAILS_ONCE, resources="CPU=0")
        assert launcher.succeeds() == "[task 0] incarnation 2 is in round 1\n"
        assert "task 0 killed by SIGKILL; restart 1 of 10" in launcher.err
        ray.await_nothing_left()


ONE_OF_A_GROUP_FAILS_ONCE = """
import os, signal, time, coordsvc_client
with coordsvc_client.connect_sync() as client:
    client.begin_loop()
    client.barrier("admitted")
    if client.incarnation == 1:
        time.sleep(3600) if client.group_rank else os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.slow
def test_a_group_restarts_as_one():
    with ray_cluster(nodes=0) as ray:
        program = (sys.executable, "-c", ONE_OF_A_GROUP_FAILS_ONCE)
        launcher = ray.run("-n", 2, "--group-size", 2, "--", *program, resources="CPU=0")
        launcher.succeeds()
        assert "task 0 killed by SIGKILL; restart 1 of 10" in launcher.err
        assert "task 1 killed with its group; restart with its mate task 0" in launcher.err
        ray.await_nothing_left()
