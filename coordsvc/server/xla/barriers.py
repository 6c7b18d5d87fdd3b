"""JAX's barriers, as the core's."""

from collections.abc import Sequence

from grpc import StatusCode

from coordsvc.core.xla_requests import RollCall, ThreadedBarrier
from coordsvc.server.xla.faults import Fault
from coordsvc.server.xla.process import Process
from coordsvc.server.xla.roster import Roster
from coordsvc_proto import messages as m
from coordsvc_proto import xla_pb2 as pb
from coordsvc_proto.checks import Invalid
from coordsvc_proto.taskset import TaskSet


async def wait(roster: Roster, process: Process, request: pb.BarrierRequest) -> pb.BarrierResponse:
    name, tasks = request.barrier_id, _tasks(roster, request.task_ids)
    timeout = max(request.barrier_timeout_in_ms, 0) / 1000
    if name == roster.settings.begin_barrier:
        if tasks is not None:
            raise Invalid(f"the begin barrier {name!r} is for all processes; leave out process_ids")
        begin = m.BeginLoop(timeout=timeout, quorum_timeout=timeout)
        await process.ask(begin, m.RoundStarted, name)
    elif name == "begin_loop":
        raise Invalid(
            "the name 'begin_loop' is reserved; rename it, or make it --jax-begin-barrier"
        )
    else:
        # The client counts its passes, and that is how the core tells set-up uses apart.
        barrier = ThreadedBarrier(name, tasks, max(request.counter, 0), timeout=timeout)
        await process.ask(barrier, m.Released, name)
    return pb.BarrierResponse(counter=request.counter)


async def cancel(
    roster: Roster, process: Process, request: pb.CancelBarrierRequest
) -> pb.CancelBarrierResponse:
    process.check()
    name = request.barrier_id
    waiting = [each for each in roster.latest.values() if name in each.barriers and not each.fate]
    if not waiting:
        message = f"nobody waits at {name!r}, so there is nothing to cancel"
        raise Fault(StatusCode.FAILED_PRECONDITION, message)
    for each in waiting:
        each.send(m.Cancel(each.barriers[name]))
    return pb.CancelBarrierResponse()


async def get_alive(
    roster: Roster, process: Process, request: pb.GetAliveTasksRequest
) -> pb.GetAliveTasksResponse:
    tasks, mine = _tasks(roster, request.task_ids), process.incarnation.to_bytes(8)
    released = await process.ask(RollCall("live_devices", tasks, payload=mine), m.Released)
    alive = sorted(released.payloads)
    incarnations = [int.from_bytes(released.payloads[task_id]) for task_id in alive]
    return pb.GetAliveTasksResponse(alive_task_ids=alive, incarnations=incarnations)


def _tasks(roster: Roster, ids: Sequence[int]) -> TaskSet | None:
    """Naming all of them is the same as naming none."""
    tasks = TaskSet.of(ids)
    return tasks if tasks and tasks != TaskSet.below(roster.settings.processes) else None
