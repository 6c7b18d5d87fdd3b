"""A job with groups behind a real relay."""

import signal

WORKER = """
import coordsvc_client
with coordsvc_client.connect_sync() as client:
    for rnd in client.loop(2):
        with rnd:
            print("round", rnd.step, rnd.members, rnd.sources, client.group, client.group_rank)
            if client.task_id == 3 and client.incarnation == 1:
                input()
            if client.task_id == 0 and rnd.number == 2:
                input()
            print("ended", rnd.end(retry_unless_ok=True).members)
"""


def test_a_kill_takes_a_group_out_and_it_comes_back_as_one(serve, relay, script):
    front = relay(serve())

    def start(task_id):
        return script(WORKER, **front.variables(task_id, 4), COORDSVC_GROUP_SIZE="2")

    workers = [start(task_id) for task_id in range(4)]
    workers[3].expect(r"^round 0 \(0, 1, 2, 3\) \(0, 1\) 1 1$")
    front.await_task(2, waiting_at="end_loop")
    workers[3].signal(signal.SIGKILL)
    assert workers[3].wait() == -signal.SIGKILL
    workers[0].expect(r"^ended \(0, 1\)\nround 0 \(0, 1\) ")
    front.await_task(2, state="unsynced", waiting_at="begin_loop")
    assert front.status().group_size == 2
    assert "the groups of task 2 lack task 3" in front.status().waits[0]
    workers[3] = start(3)
    front.await_task(3, incarnation=2, waiting_at="begin_loop")
    workers[0].go_on()
    for task_id, worker in enumerate(workers):
        last_round = f"round 1 (0, 1, 2, 3) (0, 1) {task_id // 2} {task_id % 2}\n"
        assert worker.succeeds().endswith(last_round + "ended (0, 1, 2, 3)\n")
