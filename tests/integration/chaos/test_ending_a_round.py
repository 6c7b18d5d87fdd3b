"""The plugin sees `rnd.end` as two barriers, and can stop a worker between them."""

import sys

STEPS = 6
WORKER = f"""
import coordsvc_client
with coordsvc_client.connect_sync() as client:
    for rnd in client.loop({STEPS}):
        with rnd:
            rnd.end(retry_unless_ok=True)
"""
COMMAND = [sys.executable, "-c", WORKER]


def steps_begun_in_one_trip(cluster, task):
    operations = cluster._rig.history.operations
    return [each.step for each in operations if each.task == task and each.ahead]


async def test_workers_make_two_calls_only_while_a_test_watches(cluster):
    await cluster.start(COMMAND, 2)
    async with cluster.when(1, after="end_loop", step=1):
        await cluster.wait_for(0, waiting_at="begin_loop")
        status = await cluster.status()
        assert (status.step, status.tasks[1].waiting_at) == (1, None)
    async with cluster.when(0, before="begin_loop", step=4):
        await cluster.wait_for(1, waiting_at="begin_loop")
        assert (await cluster.status()).step == 3
    await cluster.wait_finished()
    assert steps_begun_in_one_trip(cluster, 0) == steps_begun_in_one_trip(cluster, 1) == [5, 6]
    assert [each.step for each in cluster.rounds] == list(range(STEPS + 1))


async def test_a_watch_may_begin_when_its_worker_has_voted(cluster):
    await cluster.start(COMMAND, 2)
    async with cluster.when(1, before="end_loop", step=2):
        await cluster.wait_for(0, waiting_at="end_loop")
    async with cluster.when(0, after="end_loop", step=2):
        await cluster.wait_for(1, waiting_at="begin_loop")
        await cluster.kill(0, report=True)
    await cluster.wait_finished()
    assert [each.step for each in cluster.rounds] == list(range(STEPS + 1))


async def test_every_point_of_the_loop_can_be_reached(cluster):
    await cluster.start(COMMAND, 2)
    async with cluster.when(1, arrives_at="end_loop", step=1):
        assert (await cluster.status()).tasks[0].waiting_at is None
    async with cluster.when(1, after="end_loop"):
        assert (await cluster.status()).step == 1
    async with cluster.when(1, arrives_at="begin_loop", step=4):
        assert (await cluster.status()).step == 3
    async with cluster.when(0, after="begin_loop", step=5):
        await cluster.wait_for(1, waiting_at="end_loop")
        await cluster.kill(0, report=True)
    await cluster.wait_finished()
    assert [(each.step, each.departed) for each in cluster.rounds if each.departed] == [(5, (0,))]
