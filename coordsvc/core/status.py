"""Describes a job, for people and programs."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from coordsvc.core.barriers.base import OpenBarrier
from coordsvc.core.jobs.client import Client, OpenCall
from coordsvc.core.jobs.job import Job
from coordsvc.core.jobs.reports import Reports, summarize
from coordsvc_proto.status import JobStatus, TaskStatus
from coordsvc_proto.taskset import TaskSet

_NO_REPORTS = Reports()


@dataclass
class Census:
    """All of a coordinator's jobs and clients, by state."""

    jobs: Counter[str] = field(default_factory=Counter)
    tasks: Counter[str] = field(default_factory=Counter)
    longest_wait: float = 0.0
    roles: Counter[str | None] = field(default_factory=Counter)
    """Of the synced tasks."""
    updates_per_second: float = 0.0
    staleness: float = 0.0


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
        group_size=roster.sizes.group_size,
    )


def brief_status(job: Job, caller: Client) -> JobStatus:
    """The summary, and the entries of the caller's group."""
    if caller.is_observer:
        return job_summary(job)
    group = sorted([caller, *job.roster.mates(caller)], key=lambda client: client.id)
    tasks = {each.id: replace(_client_status(job, each, None), history=()) for each in group}
    return replace(job_summary(job), tasks=tasks)


def job_status(job: Job) -> JobStatus:
    clients = sorted(job.roster.clients.values(), key=lambda client: abs(client.id))
    tasks = [client for client in clients if not client.is_observer]
    held_up = _held_up(job)
    return replace(
        job_summary(job),
        tasks={task.id: _client_status(job, task, held_up.get(task.id)) for task in tasks},
        observers=tuple(_client_status(job, each, None) for each in clients if each.is_observer),
        waits=tuple(barrier.explain() for barrier in job.barriers.occupied()),
        metrics=summarize(task.reports for task in tasks if task.reports),
    )


def take_census(jobs: Iterable[Job]) -> Census:
    census = Census()
    for job in jobs:
        census.jobs[job.state] += 1
        census.tasks.update(client.state for client in job.roster.clients.values())
        synced = (each for each in job.roster.clients.values() if each.state == "synced")
        reports = [each.reports for each in synced if each.reports]
        census.roles.update(each.role for each in reports)
        if servers := [each.latest for each in reports if each.role == "server"]:
            # Every index is applied on every server, so a job's rate is not their sum.
            census.updates_per_second += max(each.get("updates_per_second", 0) for each in servers)
            census.staleness = max(census.staleness, *(x.get("staleness", 0) for x in servers))
        for barrier in job.barriers.occupied():
            census.longest_wait = max(census.longest_wait, barrier.longest_wait)
    return census


def _held_up(job: Job) -> dict[int, str]:
    """For each task that waits at no barrier, the one that has waited longest for it."""
    clients = job.roster.clients.items()
    idle = TaskSet.of(id_ for id_, each in clients if id_ >= 0 and not each.barrier_waits())
    names: dict[int, str] = {}
    for barrier in sorted(job.barriers.occupied(), key=lambda each: -each.longest_wait):
        if blamed := barrier.missing() & idle:
            name = _place_name(job, next(iter(barrier.waits.values())))
            names |= dict.fromkeys(blamed, name or "")
            idle -= blamed
    return names


def _client_status(job: Job, client: Client, holding_up: str | None) -> TaskStatus:
    calls = (*client.barrier_waits(), *client.calls.values())
    call = next((each for each in calls if not each.standing and _place_name(job, each)), None)
    reports = client.reports or _NO_REPORTS
    stage = behind = None
    if client.joining and client.state == "unsynced" and client.wait is None and not job.over:
        stage, behind = client.joining[0], max(0, job.roster.round.step - client.joining[1])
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
        holding_up=holding_up,
        lateness_seconds=client.lateness,
        role=reports.role,
        joining=stage,
        steps_behind=behind,
    )


def _place_name(job: Job, call: OpenCall) -> str | None:
    if isinstance(call.place, OpenBarrier):
        name = call.place.name
        return name if call is call.client.wait or call.threaded else f"side barrier {name}"
    key = job.keys.awaited_by(call)
    return None if key is None else f"key {key}"
