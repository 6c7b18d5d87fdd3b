"""The launcher's side of Ray, with stand-ins for the cluster. Nothing here starts Ray."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from unittest.mock import AsyncMock, Mock

import pytest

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
