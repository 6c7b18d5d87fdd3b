"""What differs from one demo to the other."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass

from coordsvc_client import Client, JobStatus

RED, GREEN, YELLOW = 31, 32, 33

Row = tuple[int, str]
"""A task's colour and text on the panel."""
Finding = tuple[bool, str]
"""Whether a claim holds, and what was seen."""
Kill = Callable[[int, str], None]
"""Takes a task's id, and the words that introduce it."""


@dataclass(frozen=True)
class Story:
    command: str
    opening: str
    headline: str
    """Of the timeline."""
    module: str
    """What each task runs."""
    tasks: int
    servers: int | None
    steps: int
    strike: Callable[[Client, Kill], Awaitable[None]]
    figures: Callable[[JobStatus], str]
    """What follows the progress bar."""
    census: Callable[[JobStatus], str]
    """What stands for the rows when the output is no terminal."""
    row: Callable[[JobStatus, int, bool], Row]
    """It is told a task's id, and whether that task has a process."""
    reports: tuple[str, ...]
    """The keys that `judge` needs."""
    judge: Callable[[Mapping[str, bytes], float], Iterable[Finding]]
    """It is given the job's keys, and the seconds that the demo has taken."""


def condition(job: JobStatus, task_id: int, has_process: bool) -> Row:
    """Of a task that is not at work."""
    task = job.tasks.get(task_id)
    if task is None:
        return YELLOW, "starting"
    if task.state in ("lost", "failed"):
        return (YELLOW, "restarting") if has_process else (RED, "dead")
    return (GREEN, "done") if task.state == "done" else (YELLOW, task.joining or "joining")


def judge_accuracy(accuracy: float, target: float, seconds: float) -> Finding:
    return accuracy >= target, f"test accuracy {accuracy:.3f} (target {target}), in {seconds:.0f} s"
