"""`coordsvc run --ray` on a real Ray head. tests/slow/ray/ has a whole cluster."""

import sys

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
