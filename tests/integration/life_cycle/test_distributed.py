"""`distributed`, with real JAX processes on the CPU. Each process goes through several cases."""

import asyncio
import signal
from pathlib import Path

import pytest

import coordsvc_client
from coordsvc_client import BarrierTimeout, InvalidRequest
from tests.support.harness import PATIENCE, Questions, eventually, process_state

pytestmark = pytest.mark.jax

WORKER = Path(__file__).with_name("worker.py")


@pytest.fixture
def coordinator(coordinator):
    return Questions(coordinator.address)


@pytest.fixture
def start(python, coordinator):
    def start(story, task_id, num_tasks=2):
        variables = coordinator.variables(task_id, num_tasks)
        return python(WORKER, story, **variables, JAX_NUM_CPU_DEVICES="1")

    return start


def test_both_clients_enter_sum_share_sigterm_and_leave_nothing_behind(start):
    workers = [start("blocking", 0), start("awaiting", 1)]
    for task_id, worker in enumerate(workers):
        worker.expect(f"process {task_id} of 2 has the sum 3 over gloo")
        worker.expect("left with the original error")
        worker.expect("left 0 sockets and 0 of JAX's threads")
        worker.expect("a forked child died of SIGTERM")
        worker.expect("ready for SIGTERM")
    workers[1].signal(signal.SIGTERM)
    assert workers[0].expect(r"JAX agreed to save; notice: (\w+)")[1] == "False"
    assert workers[1].expect(r"JAX agreed to save; notice: (\w+)")[1] == "True"
    for worker in workers:  # Or the one that is restarted would wait for one that is done.
        assert "Preempted" in worker.succeeds()
    assert "process 0 of 1 has the sum 1" in workers[1].out  # After the block, it is on its own.


@pytest.mark.slow
def test_a_dead_peer_neither_holds_up_the_exit_nor_hides_the_error_and_all_restart(start):
    survivor, victim = start("outlive", 0), start("stay", 1)
    survivor.expect("inside")
    victim.expect("inside")
    victim.signal(signal.SIGKILL)
    assert victim.wait() == -signal.SIGKILL
    survivor.go_on()
    survivor.expect("left with the original error")
    assert "still inside" not in survivor.err

    second = start("stay", 1)
    assert survivor.wait() == 1
    assert survivor.err.endswith("exit with a failure, to be restarted too\n")

    first = start("give_up", 0)
    first.expect("process 0 of 2 has the sum 3")
    second.expect("process 1 of 2 has the sum 3")
    first.go_on()  # This time the peer is alive, and never leaves.
    assert first.wait() == 1
    assert "tasks [1] are still inside distributed()" in first.err
    assert first.err.endswith("ZeroDivisionError: the original error\n")


async def test_task_0_sends_an_older_process_away_and_waits_for_its_successor(
    coordinator, monkeypatch
):
    from coordsvc_client.jax._distributed.meeting import Meeting

    def meeting(client, held_before):
        monkeypatch.setattr(Meeting, "_held_before", held_before)
        return Meeting(client, 2, asyncio.sleep)

    def connect(task_id):
        return coordsvc_client.connect(coordinator.address, job="job", task_id=task_id, num_tasks=2)

    async with connect(0) as host, connect(1) as guest, asyncio.TaskGroup() as group:
        group.create_task(meeting(host, 0).invite("the address", PATIENCE))
        with pytest.raises(InvalidRequest, match="to be restarted too"):
            await meeting(guest, 1).join(PATIENCE)
        assert await meeting(guest, 0).join(PATIENCE) == "the address"


@pytest.mark.slow
def test_a_frozen_service_holds_up_the_exit_only_for_the_timeout(start):
    frozen, other = start("stay", 0), start("give_up", 1)
    frozen.expect("inside")
    other.expect("inside")
    frozen.signal(signal.SIGSTOP)
    eventually(lambda: process_state(frozen.pid) == "T")
    other.go_on()
    assert other.wait() == 1
    assert "jax.distributed did not shut down: it took over" in other.err
    assert other.err.endswith("ZeroDivisionError: the original error\n")


@pytest.mark.slow
def test_cancelling_and_sigterm_in_the_other_orders(start):
    worker = start("other_orders", 0, num_tasks=1)
    worker.expect("cancelled; initialized: False")
    worker.expect("JAX heard a SIGTERM from before the block")
    worker.expect(r"before the block\n(.*\n)*JAX agreed to save; notice: True")
    worker.expect("left a block with no handler of Python's")
    assert worker.wait() == -signal.SIGTERM


@pytest.mark.parametrize("task_id", [0, 1])
def test_a_missing_task_is_named_and_jax_is_left_as_it_was(coordinator, task_id):
    import jax

    from coordsvc_client.jax import distributed

    before = dict(jax.config.values), signal.getsignal(signal.SIGTERM)
    with coordsvc_client.connect_sync(
        coordinator.address, job="job", task_id=task_id, num_tasks=2
    ) as client:
        with pytest.raises(BarrierTimeout) as caught, distributed(client, "mpi", timeout=0.05):
            pytest.fail("it entered alone")
        assert (caught.value.arrived, caught.value.missing) == ((task_id,), (1 - task_id,))
        assert client.kv.list("") == {}
    assert not jax.distributed.is_initialized()
    assert (dict(jax.config.values), signal.getsignal(signal.SIGTERM)) == before


@pytest.mark.parametrize("task_id", [0, 1])
def test_a_task_that_is_done_is_named_as_the_cause(coordinator, task_id):
    from coordsvc_client.jax import distributed

    job = {"address": coordinator.address, "job": "job", "num_tasks": 2}
    with coordsvc_client.connect_sync(**job, task_id=1 - task_id):
        pass
    with (
        coordsvc_client.connect_sync(**job, task_id=task_id) as client,
        pytest.raises(BarrierTimeout, match=rf"tasks \[{1 - task_id}\] have left as done"),
        distributed(client, timeout=0.05),
    ):
        pytest.fail("it entered alone")


async def test_misuse_names_the_remedy(coordinator):
    from coordsvc_client.jax import distributed

    job = {"address": coordinator.address, "job": "job"}
    async with coordsvc_client.connect(**job, task_id=1, num_tasks=1, max_tasks=2) as client:
        with pytest.raises(TypeError, match="async with"), distributed(client):
            pytest.fail("it entered")
        with pytest.raises(InvalidRequest, match="cannot grow"):
            await distributed(client).__aenter__()
        with pytest.raises(InvalidRequest, match="shutdown_timeout must be a positive"):
            distributed(client, shutdown_timeout=-1)
        async with coordsvc_client.connect(**job, observer=True) as observer:
            with pytest.raises(InvalidRequest, match="connect with a task id"):
                distributed(observer)


@pytest.mark.parametrize(
    ("backend", "on_cpu"),
    [
        (None, None),
        ("gloo", "gloo"),
        ("cpu:gloo,cuda:nccl", "gloo"),
        (" CUDA : Nccl ,\tCpu:MPI ", "mpi"),
        ("nccl", None),
    ],
)
def test_backend(backend, on_cpu):
    from coordsvc_client.jax._distributed.backend import backend_options

    assert backend_options(backend).get("jax_cpu_collectives_implementation") == on_cpu


@pytest.mark.parametrize(
    ("backend", "message"),
    [
        ("cpu:nccl", "'cpu:nccl'; choose from gloo, mpi, nccl, cpu:gloo, cpu:mpi, cuda:nccl"),
        ("gloo,ucc", "unknown entry 'ucc'"),
        ("", "unknown entry ''"),
        ("gloo,cpu:mpi", "both gloo and mpi"),
        (["gloo"], "must be a str"),
    ],
)
def test_bad_backend(backend, message):
    from coordsvc_client.jax._distributed.backend import backend_options

    with pytest.raises(InvalidRequest, match=message):
        backend_options(backend)
