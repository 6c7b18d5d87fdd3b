"""A launcher that comes to a running job takes its sizes, and free ids, from the coordinator."""

import asyncio
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from coordsvc.launch.process import StartError
from coordsvc.launch.remote_job import SHORTEST_HOLD, RemoteJob
from coordsvc.text import flag
from coordsvc_proto.status import JobStatus
from coordsvc_proto.taskset import NO_TASKS

_log = logging.getLogger("coordsvc.launcher")

_SIZES = ("num_tasks", "min_tasks", "max_tasks")
_RETRY_INTERVAL = 0.5
# Until this launcher's first check-in, before which it may have to reach Ray or ask for GPUs.
_FIRST_HOLD = 30.0


@dataclass(frozen=True)
class Layout:
    """What is None was not given."""

    workers: int | None
    first_task: int | None
    num_tasks: int | None
    min_tasks: int | None
    max_tasks: int | None
    servers: int | None
    group_size: int | None = None
    granted: Sequence[int] | None = None

    @property
    def task_ids(self) -> Sequence[int]:
        first = self.first_task or 0
        return self.granted or range(first, first + (self.workers or 1))


async def fit_into(job: RemoteJob, given: Layout) -> Layout:
    """Returns `given` if there is no such job yet."""
    status = await job.check_in(NO_TASKS, 0)
    if status is None or not status.num_tasks:
        if given.workers is None:
            raise StartError(
                f"there is no job {job.name!r} to add a worker to; check --job, or give -n"
                if job.answered
                else f"no coordinator at {job.address} answered; start one, or check --address"
            )
        return given
    sizes = {name: getattr(status, name) for name in (*_SIZES, "group_size")}
    if job.over:
        return replace(given, workers=1, first_task=0, **sizes)  # It will run nothing.
    for name, size in sizes.items():
        if (ours := getattr(given, name)) not in (None, size):
            raise StartError(
                f"{flag(name)} is {ours}, but job {job.name!r} has {name} = {size}; leave it out "
                "to join that job, or choose another --job"
            )
    if any(getattr(given, name) is not None for name in ("first_task", *_SIZES)):
        return replace(given, **sizes)
    granted = await _free_ids(job, status, given.workers)
    if granted is None and status.synced and not job.over:
        _log.warning("taking the place of the workers of job %r, which is running", job.name)
    return replace(given, granted=granted, servers=given.servers or await _servers(job), **sizes)


async def _servers(job: RemoteJob) -> int | None:
    """Of `train_ps`, if its last server and its first worker have reported their roles."""
    status = await job.status()
    roles = {task_id: task.role for task_id, task in status.tasks.items()} if status else {}
    return next((x for x in roles if (roles.get(x - 1), roles[x]) == ("server", "worker")), None)


async def _free_ids(job: RemoteJob, status: JobStatus, workers: int | None) -> Sequence[int] | None:
    """None if this launcher is to take the place of the one that had the whole job."""
    count, is_whole = workers or status.group_size, workers == status.num_tasks
    if is_whole and (count == status.max_tasks or job.is_first_release):
        return None
    if job.is_first_release:
        raise StartError("this coordinator is too old to hand out ids; give --first-task")
    # A launcher that has just died still holds its ids.
    deadline = time.monotonic() + (SHORTEST_HOLD + 1) * (count <= status.max_tasks - status.synced)
    while await job.check_in(NO_TASKS, _FIRST_HOLD, count) and not job.over:
        if job.granted:
            _log.info("adding %s to job %r", job.granted, job.name)
            return list(job.granted)
        if time.monotonic() >= deadline:
            break
        await asyncio.sleep(_RETRY_INTERVAL)
    if is_whole or job.over:
        return None
    lack = f"fewer than {count} free ids" if count > 1 else "no free id"
    if 1 < status.group_size <= count:
        lack += f" in whole groups of {status.group_size}"
    raise StartError(
        f"job {job.name!r} has max_tasks = {status.max_tasks}, and {lack}; start fewer workers, "
        "replace running ones with --first-task, or give the next job a larger --max-tasks"
    )
