"""Real workers tell their recorder about groups."""

import sys

WORKER = """
import coordsvc_client
with coordsvc_client.connect_sync(group_size=2) as client:
    client.begin_loop(step=(9, 3, 5, 6)[client.task_id])
    client.barrier("end")
"""


async def test_a_cold_job_s_source_is_recorded_as_a_whole_group(cluster):
    await cluster.start([sys.executable, "-c", WORKER], 4)
    await cluster.wait_finished()
    assert [(each.step, each.sources) for each in cluster.rounds] == [(5, (2, 3))]
    assert cluster._rig.history.group_size == 2
