"""What a coordinator tells launchers: how their workers stand, and which ids are free."""

from collections import OrderedDict
from itertools import chain, islice

from coordsvc.core.jobs.job import Job
from coordsvc.core.persistence.records import Presence
from coordsvc.core.status import job_summary
from coordsvc_proto import admin, limits
from coordsvc_proto.taskset import NO_TASKS, TaskSet


class Launchers:
    """Holds are not stored, since every launcher renews its own within seconds."""

    def __init__(self) -> None:
        self._holds: OrderedDict[tuple[str, TaskSet], float] = OrderedDict()

    def check_in(
        self, job: Job | None, request: admin.CheckInRequest, now: float
    ) -> admin.CheckInReply:
        self._hold(request.job, request.tasks, now + request.hold, now)
        if job is None:
            return admin.CheckInReply(None, {}, NO_TASKS)
        granted = self._free_ids(job, request.more, now) if request.more else NO_TASKS
        self._hold(request.job, granted, now + request.hold, now)
        return admin.CheckInReply(job_summary(job), _absences(job, request.tasks, now), granted)

    def _hold(self, job: str, tasks: TaskSet, until: float, now: float) -> None:
        holds = self._holds
        if tasks:
            holds.pop((job, tasks), None)
            holds[job, tasks] = until
        while holds and (len(holds) > limits.MAX_LAUNCHERS or next(iter(holds.values())) <= now):
            holds.popitem(last=False)

    def _free_ids(self, job: Job, count: int, now: float) -> TaskSet:
        in_use = (Presence.PRESENT, Presence.DONE)
        clients = job.roster.clients.values()
        free = TaskSet.below(job.roster.sizes.max_tasks) - TaskSet.of(
            each.id for each in clients if each.presence in in_use and not each.is_observer
        )
        for (name, tasks), until in self._holds.items():
            if name == job.scope.job and until > now:
                free -= tasks
        # Whole groups as far as they go. The rest completes groups that others have begun.
        size = job.roster.sizes.group_size
        spans = (range(x.start + -x.start % size, x.stop - x.stop % size) for x in free.ranges())
        whole = TaskSet(tuple(bound for ids in spans if ids for bound in (ids.start, ids.stop)))
        granted = TaskSet.of(islice(whole, count - count % size))
        granted |= TaskSet.of(islice(chain(free - whole, whole - granted), count % size))
        return granted if len(granted) == count else NO_TASKS


def report_exit(job: Job, command: admin.ReportExitRequest) -> admin.ExitOutcome:
    client = job.roster.clients.get(command.task_id)
    if client is None or client.launch_id != command.launch_id:
        return admin.ExitOutcome(job.state, "")
    job.on_exit(client, command.cause)
    job.settle()
    return admin.ExitOutcome(job.state, client.state, client.advanced, client.notified)


def _absences(job: Job, tasks: TaskSet, now: float) -> dict[int, admin.Absence]:
    clients, absences = job.roster.clients, {}
    for task_id in tasks if len(tasks) < len(clients) else filter(tasks.__contains__, clients):
        if (client := clients.get(task_id)) is not None and (absence := client.absence):
            kind = "deserted" if client.deserted else absence
            absences[task_id] = admin.Absence(kind, client.launch_id, now - client.absent_since)
    return absences
