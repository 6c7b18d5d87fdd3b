"""The calls by which a JAX process joins, shows that it lives, and leaves."""

import asyncio
from dataclasses import replace

from grpc import StatusCode

from coordsvc.core.xla_requests import SignOff, ThreadedBarrier
from coordsvc.server.xla import keys
from coordsvc.server.xla.faults import Fault
from coordsvc.server.xla.process import SHUT_DOWN, Process
from coordsvc.server.xla.roster import LAUNCH_ID, Roster
from coordsvc_proto import admin, checks
from coordsvc_proto import messages as m
from coordsvc_proto import xla_pb2 as pb

_CLOSED = "its connection closed, or was silent for --heartbeat-timeout"


async def register(
    roster: Roster, request: pb.RegisterTaskRequest, timeout: float | None
) -> pb.RegisterTaskResponse:
    """As a set-up barrier, it waits for every process, and a restarted one passes at once."""
    if not 0 <= request.source_task_id < (count := roster.settings.processes):
        raise checks.Invalid(
            f"process_id is {request.source_task_id}, but the coordinator expects {count} "
            "processes; give it --jax-processes equal to num_processes"
        )
    process = roster.admit(request.source_task_id, request.incarnation)
    barrier = ThreadedBarrier("jax.distributed.initialize", timeout=timeout)
    try:
        start = await process.ask(barrier, m.Released)
    except (asyncio.CancelledError, Fault):
        roster.lose(process, "it did not get through jax.distributed.initialize")
        raise
    if not start.replayed and process.restarted and roster.last_start is not start:
        keys.forget_last_run(process, keep_devices=len(start.members or ()) < count)
        roster.last_start = start  # Only now: if this process has just died, the next one does it.
    if not process.registered:
        process.registered = True
        roster.note_change()
        # Until it polls, it has no open call whose end would show its death.
        process.poll_deadline = asyncio.get_running_loop().call_later(
            roster.patience, roster.lose, process, "it registered, and then was silent"
        )
    return pb.RegisterTaskResponse(service_incarnation=roster.incarnation)


async def heartbeat(roster: Roster, process: Process, _: object) -> pb.HeartbeatResponse:
    if process.fate is not SHUT_DOWN:  # One may be under way, and a failure would delay its exit.
        process.check()
    return pb.HeartbeatResponse(service_incarnation=roster.incarnation)


async def poll_for_error(roster: Roster, process: Process, _: object) -> pb.PollForErrorResponse:
    if process.poll_deadline is not None:
        process.poll_deadline.cancel()
    try:
        await process.ended.wait()
    except asyncio.CancelledError:
        roster.lose(process, _CLOSED)
        raise
    assert process.fate is not None
    raise Fault.of(process.fate)


async def report_error(
    roster: Roster, process: Process, request: pb.ReportErrorToServiceRequest
) -> pb.ReportErrorToServiceResponse:
    error = checks.clip_error(request.error_message)
    process.step(m.Leave(m.LeaveReason.FAILED, error))
    roster.retire(process, m.Error(m.ErrorCode.LEFT, f"task {process.task_id} failed: {error}"))
    return pb.ReportErrorToServiceResponse()


async def shut_down(
    roster: Roster, process: Process, timeout: float | None
) -> pb.ShutdownTaskResponse:
    if roster.settings.unrecoverable:
        await _wait_for_the_others(process, timeout)
    # JAX shuts down after an uncaught exception too, which only the exit status shows.
    launched = roster.settings.clean_exit is not None
    process.step(SignOff() if launched else m.Leave(m.LeaveReason.DONE))
    roster.retire(process, SHUT_DOWN)
    return pb.ShutdownTaskResponse()


async def watch_tasks(
    roster: Roster, _: Process, request: pb.WatchTasksRequest
) -> pb.WatchTasksResponse:
    return await roster.states_after(request.version_number)


def on_exit(roster: Roster, report: admin.ReportExitRequest) -> admin.ReportExitRequest:
    """Returns the launcher's report in the form that the core needs."""
    process, settings = roster.latest.get(report.task_id), roster.settings
    if process is None or report.job != settings.job or settings.clean_exit is None:
        return report
    if process.fate is SHUT_DOWN and report.cause == settings.clean_exit:
        process.send(m.Leave(m.LeaveReason.DONE))
    return replace(report, launch_id=LAUNCH_ID)


async def _wait_for_the_others(process: Process, timeout: float | None) -> None:
    try:
        await process.ask(ThreadedBarrier("jax.distributed.shutdown", timeout=timeout), m.Released)
    except Fault as fault:
        if fault.code is StatusCode.DEADLINE_EXCEEDED:
            process.step(m.Abort(str(fault)))
        raise
