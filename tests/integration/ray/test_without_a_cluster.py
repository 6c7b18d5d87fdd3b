"""The launcher's side of Ray, with stand-ins for the cluster. Nothing here starts Ray."""

import asyncio
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import AsyncMock, Mock

import pytest

from coordsvc.ray import run
from coordsvc_client import CoordinationError, InvalidRequest
from tests.support.harness import PATIENCE

pytestmark = pytest.mark.jax


async def test_output_that_nobody_reads_leaves_the_executor_free_for_reports():
    from coordsvc.launch.ray.site import RayWorker

    loop = asyncio.get_running_loop()
    loop.set_default_executor(ThreadPoolExecutor(1))
    blocked, unblocked = asyncio.Event(), threading.Event()

    def write(target, lines):
        loop.call_soon_threadsafe(blocked.set)
        unblocked.wait()

    actor = Mock()
    actor.read.remote = AsyncMock(side_effect=[[(1, b"a line\n")], None])
    worker = RayWorker(actor, 1, write)
    try:
        await blocked.wait()
        await asyncio.wait_for(asyncio.to_thread(int), PATIENCE)
    finally:
        unblocked.set()
        await worker._copy


def test_the_last_of_two_jobs_closes_the_connection_that_they_share(monkeypatch):
    import ray

    from coordsvc.launch.ray import connection, site

    calls = []
    monkeypatch.setattr(ray, "init", lambda *_, **__: calls.append("init"))
    monkeypatch.setattr(ray, "shutdown", lambda: calls.append("shutdown"))
    monkeypatch.setattr(ray, "is_initialized", lambda: calls[-1:] == ["init"])
    monkeypatch.setattr(site, "RaySite", Mock())
    with ExitStack() as first:
        first.enter_context(connection.ray_cluster("auto", {}))
        with connection.ray_cluster("auto", {}):
            first.close()
            assert calls == ["init"]
    assert calls == ["init", "shutdown"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"command": "python train.py"}, "a list of words"),
        ({"command": ["python", "train.py", "--steps", 10]}, "a list of words"),
        ({"command": Path("train.py")}, "a list of words"),
        ({"resources": "GPU=1"}, "must map names to amounts"),
        ({"command": []}, "no program was given"),
        ({"workers": 0}, "not a whole number"),
        ({"restarts": 3}, "unrecognized arguments: --restarts"),
        ({"resources": {"GPU": -1}}, "'GPU=-1'; give each resource once"),
        ({"resources": {"GPU": 1, "gpu": 2}}, "'gpu=2'; give each resource once"),
        ({"jax": True}, "--jax serves this machine alone"),
        ({"workers": 3, "group_size": 2}, "-n 3 is no multiple of --group-size 2"),
        ({"ray": "ray://127.0.0.1:10001"}, "run this on a node of the cluster"),
    ],
)
def test_bad_arguments(monkeypatch, arguments, message):
    monkeypatch.setitem(sys.modules, "ray", None)  # Outside the namespace, nothing may start Ray.
    with pytest.raises(InvalidRequest, match=message):
        run(**{"command": ["true"], "workers": 1} | arguments)


def test_without_ray_it_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(CoordinationError, match="install the ray extra"):
        run(["true"], 1)
