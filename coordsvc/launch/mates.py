"""When a task of a group exits, its mates on this launcher are ended, to restart as one."""

import asyncio
import logging
import time
from collections.abc import Sequence

from coordsvc.launch.remote_job import RemoteJob
from coordsvc.launch.run import Run
from coordsvc_proto.net.environment import ENDED_WITH_GROUP

_log = logging.getLogger("coordsvc.launcher")

TIME_TO_FOLLOW = 1.0
"""For a mate to exit by itself, and to write its last words."""
_LOOK_INTERVAL = 0.1


async def end_mates(first: Run, mates: Sequence[Run], job: RemoteJob, stop_timeout: float) -> None:
    """Cancel it when they have all exited. Those that outlive their job are stragglers."""
    # A mate may then be printing the error that was the real cause, or saving.
    is_patient = first.code == ENDED_WITH_GROUP or first.was_preempted
    deadline = first.ended_at + stop_timeout * is_patient
    await asyncio.sleep(first.ended_at + TIME_TO_FOLLOW - time.monotonic())
    left = list(mates)
    while (left := [each for each in left if each.is_running]) and not job.over:
        is_late = time.monotonic() >= deadline
        if due := [each for each in left if is_late or _seems_frozen(each, job)]:
            status = await job.status()  # Check-ins do not say who is done.
            for run in due:
                task = status.tasks.get(run.task_id) if status else None
                state = task.state if task else ""
                if is_late or state in ("lost", "done"):
                    left.remove(run)
                    if state != "done" and run.is_running and not job.over:
                        _kill(run, first, state)
        await asyncio.sleep(_LOOK_INTERVAL)


def _seems_frozen(run: Run, job: RemoteJob) -> bool:
    absence = job.absences.get(run.task_id)
    return absence is not None and (absence.kind, absence.launch_id) == ("lost", run.launch_id)


def _kill(run: Run, first: Run, state: str) -> None:
    _log.warning(
        "killing %s%s, because its mate %s, and a group restarts as one",
        *(run.label, ", which is lost" * (state == "lost"), first.sentence),
    )
    run.kill_with_group()
