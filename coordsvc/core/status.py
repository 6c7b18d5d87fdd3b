"""Describes a job, for people and programs."""

from dataclasses import replace

from coordsvc.core.client import Client, OpenCall
from coordsvc.core.gathering import Gathering
from coordsvc.core.job import Job
from coordsvc.core.reports import Reports, summarize
from coordsvc_proto.status import JobStatus, TaskStatus

_NO_REPORTS = Reports()


def job_summary(job: Job) -> JobStatus:
    """The part of the status whose cost does not grow with the job."""
    roster = job.roster
    return JobStatus(
        name=job.scope.job,
        state=job.state,
        reason=job.record.failure or "",
        num_tasks=roster.sizes.num_tasks,
        min_tasks=roster.sizes.min_tasks,
        max_tasks=roster.sizes.max_tasks,
        round=roster.round.number,
        step=roster.round.step if roster.round.number else None,
        synced=len(roster.synced),
    )


def job_status(job: Job) -> JobStatus:
    clients = sorted(job.roster.clients.values(), key=lambda client: abs(client.id))
    tasks = [client for client in clients if not client.is_observer]
    return replace(
        job_summary(job),
        tasks={task.id: _client_status(job, task) for task in tasks},
        observers=tuple(_client_status(job, each) for each in clients if each.is_observer),
        waits=tuple(gathering.explain() for gathering in job.barriers.gatherings()),
        metrics=summarize(task.reports for task in tasks if task.reports),
    )


def _client_status(job: Job, client: Client) -> TaskStatus:
    call = client.wait or next((c for c in client.calls.values() if _place_name(job, c)), None)
    reports = client.reports or _NO_REPORTS
    return TaskStatus(
        state=client.state,
        incarnation=client.incarnation,
        reconnecting=client.grace is not None,
        has_preemption_notice=client.notified,
        waiting_at=_place_name(job, call) if call else None,
        waiting_seconds=job.scope.world.now - call.arrived if call else None,
        last_error=client.last_error,
        step=reports.step,
        metrics=dict(reports.latest),
        history=tuple(reports.history),
    )


def _place_name(job: Job, call: OpenCall) -> str | None:
    if isinstance(call.place, Gathering):
        name = call.place.name
        return name if call is call.client.wait else f"side barrier {name}"
    key = job.keys.awaited_by(call)
    return None if key is None else f"key {key}"
