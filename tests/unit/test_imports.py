"""Protobuf is slow to load, so neither an import nor an event loop may wait for it."""

import subprocess
import sys

from tests.support.harness import PATIENCE, free_address

SAY_WHO_LOADS = """
import contextlib, sys, threading
def say(event, details):
    if (event, *details[:1]) == ("import", "google.protobuf"):
        print(threading.current_thread().name)
sys.addaudithook(say)
import coordsvc_client as c
with contextlib.suppress(c.CoordinatorUnavailable):
    c.connect_sync(sys.argv[1], job="job", observer=True, connect_timeout=0).__enter__()
"""


def test_the_clients_own_thread_loads_protobuf():
    command = [sys.executable, "-c", SAY_WHO_LOADS, free_address()]
    assert subprocess.check_output(command, text=True, timeout=PATIENCE) == "coordsvc-client\n"
