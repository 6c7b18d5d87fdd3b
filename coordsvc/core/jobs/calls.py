"""Takes each call of a connected client to the part of the job that answers it."""

from collections.abc import Sequence

from coordsvc.core.jobs.client import Client, OpenCall, Refusal
from coordsvc.core.jobs.job import CANCELLED_ITS_WAIT, Job
from coordsvc.core.jobs.reports import Reports, joining_in, size_of
from coordsvc.core.persistence.records import Presence
from coordsvc.core.status import brief_status, job_status
from coordsvc.core.xla_requests import SignOff, StandingGetKey
from coordsvc_proto import limits
from coordsvc_proto import messages as m
from coordsvc_proto.checks import Invalid

_CANCELLED = m.Error(m.ErrorCode.CANCELLED, "the caller cancelled this wait")


def carry_out(job: Job, received: list[tuple[OpenCall, Sequence[int]]], request: m.Request) -> None:
    """Each with its acks. They are from different clients, and several only if `Arrivals`."""
    calls = [call for call, acks in received if job.ledger.is_new(call, acks)]
    if not job.over:
        calls = job.barriers.take_routine(calls, request)
    for call in calls:
        if call.client.excluded and _is_sign_of_life(request):
            call.client.excluded = False
            job.roster.save(call.client)
        try:
            _dispatch(job, call, request)
        except Refusal as refused:
            job.ledger.reply([call], refused.error)
        except Invalid as invalid:
            job.ledger.reply([call], m.Error(m.ErrorCode.INVALID_REQUEST, str(invalid)))


def _is_sign_of_life(request: m.Request) -> bool:
    """A client's background work makes the others, even while its program hangs."""
    if isinstance(request, m.GetStatus):
        return not request.brief
    return not isinstance(request, m.Cancel | m.DropOut | m.NotifyPreemption | m.WaitDeparture)


def _dispatch(job: Job, call: OpenCall, request: m.Request) -> None:
    match request:
        case m.Barrier() | m.BeginLoop() | m.SetupBarrier() | m.SideBarrier() | m.WaitDeparture():
            # A finished job is cold, so a watch for departures has its answer at once.
            if job.over and not isinstance(request, m.WaitDeparture):
                raise Refusal(job.end_error())
            job.barriers.arrive(call, request)
        case m.SetKey() | m.GetKey() | m.ListKeys() | m.DeleteKey() | m.IncrementKey():
            _use_keys(job, call, request)
        case m.Report():
            _report(job, call, request)
        case m.GetStatus():
            status = brief_status(job, call.client) if request.brief else job_status(job)
            job.ledger.reply([call], status)
        case SignOff():
            call.client.signed_off = True
            job.ledger.keep_only(call.client, ())  # Its other threads no longer wait.
            job.barriers.roll_calls.on_change(call.client)
            _drop_out(job, call, "it is about to exit")
        case m.DropOut():
            _drop_out(job, call, "it withdrew from the round")
        case m.Cancel():
            _cancel(job, call, request)
        case m.NotifyPreemption():
            _notify(job, call)
        case m.Abort():
            job.fail(f"{call.client} aborted it: {request.reason}")
            raise Refusal(job.end_error())  # Reaches the caller only if the job had finished.
        case m.WaitFinished():
            _wait_finished(job, call)
        case m.Leave():
            job.leave(call.client, request)


def _use_keys(
    job: Job,
    call: OpenCall,
    request: m.SetKey | m.GetKey | m.ListKeys | m.DeleteKey | m.IncrementKey,
) -> None:
    match request:
        case m.SetKey():
            job.keys.set(call, request)
        case m.GetKey():
            if job.over and request.wait and request.key not in job.keys:
                raise Refusal(job.end_error())
            call.standing = isinstance(request, StandingGetKey)
            job.keys.get(call, request)
        case m.ListKeys():
            job.keys.list(call, request)
        case m.DeleteKey():
            job.keys.delete(call, request)
        case m.IncrementKey():
            job.keys.increment(call, request)


def _report(job: Job, call: OpenCall, request: m.Report) -> None:
    client = call.client
    if call.id > client.last_report_call:
        client.last_report_call = call.id
        client.reports = client.reports or Reports()
        sharers = max(len(job.roster.clients), job.roster.sizes.num_tasks)
        account, reports = job.scope.account, client.reports
        for sample in request.samples:
            if (joining := joining_in(sample)) and not client.synced:
                client.joining = joining
            if account.has_room(size_of(sample)):  # They are only for display, so none is refused.
                before = reports.size
                reports.add(sample, limits.MAX_JOB_HISTORY_VALUES // sharers)
                account.add(reports.size - before)
    job.ledger.reply([call], m.Done())


def _drop_out(job: Job, call: OpenCall, because: str) -> None:
    if call.id > call.client.admitting_call:
        job.barriers.drop_out(call.client, because)
    job.ledger.reply([call], m.Done())


def _cancel(job: Job, call: OpenCall, request: m.Cancel) -> None:
    if (target := call.client.calls.get(request.call_id)) is not None:
        job.ledger.answer([target], _CANCELLED)
    if request.drop_out:
        _drop_out(job, call, CANCELLED_ITS_WAIT)
    else:
        job.ledger.reply([call], m.Done())


def _notify(job: Job, call: OpenCall) -> None:
    client = call.client
    if not client.notified:
        _take_notice(job, client, f"{client} has a preemption notice")
        # The signal that ends a deserted task must not also end the mates that have moved on.
        for mate in () if client.deserted else job.roster.mates(client):
            if not mate.notified and mate.presence in (Presence.PRESENT, Presence.LOST):
                _take_notice(job, mate, f"{mate} shares the preemption notice of {client}")
    job.ledger.reply([call], m.Done())


def _take_notice(job: Job, client: Client, text: str) -> None:
    client.notified = True
    job.roster.save(client)
    job.scope.log("preemption_notice", text, client.id)
    job.barriers.begin_loop.on_notice(client)


def _wait_finished(job: Job, call: OpenCall) -> None:
    if job.over:
        job.ledger.reply([call], m.Done())
        return
    job.ledger.check_room_to_wait(call.client)
    job.ledger.park(call, job.finish_watchers)
    job.finish_watchers.calls[call] = None
