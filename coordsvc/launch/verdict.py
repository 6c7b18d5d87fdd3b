"""A launcher's last line, which gives the real cause, and its exit status."""

import logging
from dataclasses import dataclass, field

from coordsvc.launch.remote_job import RemoteJob
from coordsvc.launch.run import Run
from coordsvc_proto.taskset import TaskSet

_log = logging.getLogger("coordsvc.launcher")

OWN_IDS = "give each launcher its own --first-task"


@dataclass
class Fates:
    """What has become of a launcher's workers."""

    done: set[int] = field(default_factory=set)
    taken: set[int] = field(default_factory=set)
    given_up: dict[int, Run] = field(default_factory=dict)
    """Those that were the cause. Their mates are given up with them."""
    failed_afterwards: dict[int, Run] = field(default_factory=dict)
    """In their own code, when their part of the job was over."""


def conclude(job: RemoteJob, fates: Fates, stop_signal: int | None, *, strict: bool) -> int:
    if job.state == "finished":
        if not fates.failed_afterwards:
            _log.info("job %r finished", job.name)
            return 0
        _log.error("job %r finished, but then %s", job.name, first_story(fates.failed_afterwards))
        return int(strict)
    if stop_signal is not None:
        _log.warning("job %r stopped before its end", job.name)
        return 128 + stop_signal
    _log.error("job %r did not finish: %s", job.name, _why_unfinished(job, fates))
    return 1


def first_story(runs: dict[int, Run]) -> str:
    """The others have often failed only because that one did."""
    first, *others = runs.values()
    also = f" (and {TaskSet.of(each.task_id for each in others)} failed too)" if others else ""
    return first.story + also


def _why_unfinished(job: RemoteJob, fates: Fates) -> str:
    if job.state == "failed":
        return job.reason or "it failed"
    if not job.answered:
        return (
            f"no coordinator at {job.address} answered; start one with coordsvc serve, "
            "or check --address"
        )
    if fates.taken:
        return f"another process has taken {TaskSet.of(fates.taken)}; {OWN_IDS}"
    if job.absent and job.state:
        return "it was deleted or expired, or the coordinator restarted without it"
    return "no worker is left" + (f", as {first_story(fates.given_up)}" if fates.given_up else "")
