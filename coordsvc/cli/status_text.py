"""A job's status as tables."""

from collections.abc import Sequence

from coordsvc.cli.terminal import table
from coordsvc.text import duration, joining, number, printable
from coordsvc_proto.status import JobStatus, TaskStatus
from coordsvc_proto.taskset import TaskSet

_METRIC_COLUMNS = 6
_ERROR_WIDTH = 120


def list_jobs(jobs: Sequence[JobStatus]) -> str:
    if not jobs:
        return "no jobs"
    rows = [
        (job.name, job.state, f"{job.synced}/{job.num_tasks}", str(job.round), _or_dash(job.step))
        for job in jobs
    ]
    return table([("JOB", "STATE", "SYNCED", "ROUND", "STEP"), *rows])


def describe_job(job: JobStatus) -> str:
    notes = list(job.waits)
    if never := TaskSet.below(job.num_tasks) - TaskSet.of(job.tasks):
        notes.insert(0, f"{never} never connected")
    sections = [_headline(job), _task_table(job), "\n".join(map(printable, notes))]
    if job.metrics:
        rows = [
            (name, *map(number, (each.mean, each.min, each.max)), str(each.count))
            for name, each in job.metrics.items()
        ]
        sections.append(table([("METRIC", "MEAN", "MIN", "MAX", "TASKS"), *rows]))
    return "\n\n".join(filter(None, sections))


def _headline(job: JobStatus) -> str:
    parts = [job.state]
    if job.round:
        parts += [f"round {job.round}", f"step {job.step}"]
    if job.num_tasks:
        sizes = f"min {job.min_tasks}, max {job.max_tasks}"
        if job.group_size > 1:
            sizes += f", in groups of {job.group_size}"
        parts.append(f"{job.synced} of {max(job.num_tasks, len(job.tasks))} tasks synced ({sizes})")
    line = f"job {job.name!r}: {', '.join(parts)}"
    return f"{line}\n{printable(job.reason)}" if job.reason else line


def _task_table(job: JobStatus) -> str:
    clients = [(str(task_id), task) for task_id, task in job.tasks.items()]
    clients += [("observer", observer) for observer in job.observers]
    names = sorted({name for _, task in clients for name in task.metrics})
    shown = names[:_METRIC_COLUMNS]
    header = ("TASK", "STATE", "INCARNATION", "WAITING AT", "FOR", "STEP", *shown, "LAST ERROR")
    rows = [header, *(_task_row(label, task, shown) for label, task in clients)]
    if any(task.role for _, task in clients):
        roles = ["ROLE", *(task.role or "-" for _, task in clients)]
        rows = [(row[0], role, *row[1:]) for row, role in zip(rows, roles, strict=True)]
    if job.group_size > 1:
        groups = ["GROUP", *(str(task_id // job.group_size) for task_id in job.tasks)]
        groups += ["-"] * len(job.observers)
        rows = [(row[0], group, *row[1:]) for row, group in zip(rows, groups, strict=True)]
    text = table(rows)
    if hidden := len(names) - len(shown):
        text += f"\n(--json shows {hidden} more metrics by task)"
    return text


def _task_row(label: str, task: TaskStatus, metrics: list[str]) -> tuple[str, ...]:
    marks = [f", {joining(task.joining, task.steps_behind)}"] if task.joining else []
    marks += [", reconnecting"] * task.reconnecting
    marks += [", preemption notice"] * task.has_preemption_notice
    error = task.last_error or "-"
    return (
        label,
        task.state + "".join(marks),
        str(task.incarnation),
        task.waiting_at or "-",
        "-" if task.waiting_seconds is None else duration(task.waiting_seconds),
        _or_dash(task.step),
        *(number(task.metrics[name]) if name in task.metrics else "-" for name in metrics),
        error if len(error) <= _ERROR_WIDTH else error[: _ERROR_WIDTH - 3] + "...",
    )


def _or_dash(value: int | None) -> str:
    return "-" if value is None else str(value)
