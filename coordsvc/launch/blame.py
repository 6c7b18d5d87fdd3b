"""Which exit was the cause of a group's end. The others only followed it, and use up no restart."""

import re
import signal
import time
from collections.abc import Mapping, Sequence

from coordsvc.launch.remote_job import RemoteJob
from coordsvc.launch.run import KILLED_WITH_GROUP, Run
from coordsvc_proto.admin import Absence
from coordsvc_proto.net.environment import ENDED_WITH_GROUP
from coordsvc_proto.status import TaskStatus

# Of a task's last error, which is all that is known of another launcher's worker.
_WAS_ENDED = re.compile(rf"((status|SystemExit:) {ENDED_WITH_GROUP}|{KILLED_WITH_GROUP})$")
_MAY_HAVE_FOLLOWED = re.compile(rf"(exited with status \d+|SIGABRT|{KILLED_WITH_GROUP})$")


class Blame:
    """For one group, over all its restarts."""

    def __init__(self, job: RemoteJob, group: range) -> None:
        self._job = job
        self._group = group
        self._ends_seen: dict[int, int] = {}
        """By task, how many incarnations had ended. An end elsewhere excuses only one here."""

    async def assign(self, runs: Sequence[Run]) -> None:
        """Sets `follows` of all but the cause. Call it straight after a check-in."""
        if not (suspects := [run for run in runs if run.outcome.task_state != "done"]):
            return
        cause = _first_to_fail(suspects, self._job.absences)
        for run in suspects:
            run.follows = "" if run is cause else cause.label
        elsewhere = set(self._group) - {run.task_id for run in runs}
        was_cut_short = cause.outcome.task_state == "failed" and cause.was_ended_by_us
        if not (elsewhere or was_cut_short) or (status := await self._job.status()) is None:
            return
        tasks = status.tasks
        if was_cut_short and cause.task_id in tasks:
            cause.unprinted_error = tasks[cause.task_id].last_error or ""
        ended = [
            each for each in sorted(elsewhere) if each in tasks and self._is_new(each, tasks[each])
        ]
        if culprits := [each for each in ended if _explains(tasks[each], cause)]:
            for run in suspects:
                run.follows = f"task {culprits[0]}"

    def _is_new(self, task_id: int, task: TaskStatus) -> bool:
        is_present = task.state in ("synced", "unsynced") and not task.reconnecting
        seen = self._ends_seen.get(task_id, 0)
        self._ends_seen[task_id] = task.incarnation - is_present
        return self._ends_seen[task_id] > seen


def _first_to_fail(runs: Sequence[Run], absences: Mapping[int, Absence]) -> Run:
    """A process that fails may take longer to exit than the mates that it brings down."""
    now = time.monotonic()

    def in_trouble_since(run: Run) -> float:
        absence = absences.get(run.task_id)
        if absence is None or absence.launch_id != run.launch_id:
            return run.ended_at
        return min(run.ended_at, now - absence.seconds)

    first_exit = min(run.ended_at for run in runs)

    def rank(run: Run) -> tuple[int, float]:
        since = in_trouble_since(run)
        if run.killed_with_group:
            return (1 if since < first_exit else 3), since
        if run.code == ENDED_WITH_GROUP and not run.stopped_because:
            return 2, since
        # No mate's death sends SIGKILL, though its effects may be seen sooner than it is.
        return (0 if run.code == -signal.SIGKILL and not run.stopped_because else 1), since

    return min(runs, key=rank)


def _explains(mate: TaskStatus, run: Run) -> bool:
    """Only a graver end explains another, so two launchers never blame each other's worker."""
    error, state = mate.last_error or "", run.outcome.task_state
    if run.was_deserted and not run.was_lost and state != "failed":
        return not (_WAS_ENDED.search(error) or error.endswith("SIGABRT"))
    if not state or run.was_ended_by_us:
        return False
    if run.code == ENDED_WITH_GROUP:
        # A task that leaves after a notice keeps the last error of an earlier incarnation.
        return run.outcome.had_notice or not _WAS_ENDED.search(error)
    was_struck = mate.state == "lost" and not _MAY_HAVE_FOLLOWED.search(error)
    if run.code == -signal.SIGABRT:
        return was_struck or (mate.state == "failed" and not _WAS_ENDED.search(error))
    return run.code > 0 and was_struck
