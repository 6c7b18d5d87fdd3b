"""The status page."""

import heapq
import math
from collections.abc import Sequence
from urllib.parse import urlencode

from coordsvc.markup import Markup, table, tag
from coordsvc.text import duration, joining, number
from coordsvc_proto.status import JobStatus, TaskStatus
from coordsvc_proto.taskset import TaskSet

_ROWS = 200
_SLOWEST = 5
_METRIC_COLUMNS = 8
_COMPUTE = "compute_seconds"
# Links are relative, so that the page also works behind a proxy that adds a prefix.
_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    '<link rel="stylesheet" href="page.css"><script src="page.js" defer></script>'
)


def list_jobs(jobs: Sequence[JobStatus]) -> str:
    shown = sorted(jobs, key=lambda job: job.state in ("finished", "failed"))[:_ROWS]
    rows = [
        (
            tag("a", job.name, href="?" + urlencode({"job": job.name})),
            _state(job.state),
            f"{job.synced} of {job.num_tasks}",
            job.round,
            job.step,
        )
        for job in shown
    ]
    listing = table(("job", "state", "synced", "round", "step"), rows) if rows else None
    return _document(
        "Jobs",
        tag("h1", "Jobs"),
        listing or tag("p", "No job has connected yet."),
        _more(len(jobs) - len(shown), "jobs"),
    )


def no_such_job(name: str) -> str:
    return _document("No such job", tag("p", "There is no job named ", tag("b", name[:200]), "."))


def describe_job(job: JobStatus) -> str:
    facts = [f"round {job.round}", f"step {job.step}"] if job.round else ["no round yet"]
    facts.append(f"{job.synced} of {max(job.num_tasks, len(job.tasks))} tasks synced")
    facts.append(f"min {job.min_tasks}, max {job.max_tasks}")
    if job.group_size > 1:
        facts.append(f"groups of {job.group_size}")
    return _document(
        job.name,
        tag("h1", job.name, " ", _state(job.state)),
        tag("p", " · ".join(facts)),
        tag("p", job.reason, class_="trouble") if job.reason else None,
        *_tasks(job),
        *_waits(job),
        *_slowest(job),
        *_metrics(job),
    )


def _document(title: str, *content: Markup | None) -> str:
    links = tag("nav", tag("a", "coordsvc", href="./"), tag("a", "metrics", href="metrics"))
    notice = tag("p", "The coordinator does not answer. This is the last that it said.", id="stale")
    head = tag("head", _HEAD, tag("title", title, " - coordsvc"))
    body = tag("body", links, notice, tag("main", *content))
    return "<!doctype html>" + tag("html", head, body, lang="en")


def _tasks(job: JobStatus) -> list[Markup | None]:
    def calm(entry: tuple[int, TaskStatus]) -> tuple[bool, bool, int]:
        task_id, task = entry
        return task.holding_up is None, task.state in ("synced", "done"), task_id

    shown: list[tuple[object, TaskStatus]] = [
        *sorted(heapq.nsmallest(_ROWS, job.tasks.items(), key=calm), key=lambda entry: entry[0]),
        *(("observer", each) for each in job.observers[-_SLOWEST:]),
    ]
    names = sorted({name for _, task in shown for name in task.metrics})[:_METRIC_COLUMNS]
    roles = any(task.role for _, task in shown)
    grouped = job.group_size > 1
    header = (
        "task",
        *["group"] * grouped,
        *["role"] * roles,
        "state",
        "incarnation",
        "waiting at",
        "for",
        "holding up",
        "step",
    )
    rows = [
        (
            label,
            *[label // job.group_size if isinstance(label, int) else None] * grouped,
            *[task.role] * roles,
            _task_state(task),
            task.incarnation,
            task.waiting_at,
            None if task.waiting_seconds is None else duration(task.waiting_seconds),
            task.holding_up and tag("span", task.holding_up, class_="trouble"),
            task.step,
            *(number(task.metrics[name]) if name in task.metrics else None for name in names),
            task.last_error and tag("span", task.last_error[:400], class_="error"),
        )
        for label, task in shown
    ]
    return [
        tag("h2", "Tasks"),
        table((*header, *names, "last error"), rows),
        _more(len(job.tasks) + len(job.observers) - len(shown), "tasks and observers"),
    ]


def _waits(job: JobStatus) -> list[Markup]:
    notes = list(job.waits[:_ROWS])
    if never := TaskSet.below(job.num_tasks) - TaskSet.of(job.tasks):
        notes.insert(0, f"{never} never connected")
    items = (tag("li", each) for each in notes or ["nobody waits at a barrier"])
    return [tag("h2", "Barriers"), tag("ul", *items)]


def _slowest(job: JobStatus) -> list[Markup]:
    synced = {task_id: task for task_id, task in job.tasks.items() if task.state == "synced"}
    # Members that wait for each other in a collective reach the barrier together.
    seconds = {
        id_: task.metrics[_COMPUTE] for id_, task in synced.items() if _COMPUTE in task.metrics
    }
    measure = "its own work in a step"
    if not seconds:
        seconds = {id_: task.lateness_seconds or 0.0 for id_, task in synced.items()}
        measure = "behind the first, each round"
    valid = [(id_, value) for id_, value in seconds.items() if 0 < value < math.inf]
    if not (worst := heapq.nlargest(_SLOWEST, valid, key=lambda entry: entry[1])):
        return []
    rows = [
        (id_, duration(value), tag("meter", value=value, max=worst[0][1])) for id_, value in worst
    ]
    return [tag("h2", "Slowest tasks"), table(("task", measure, ""), rows)]


def _metrics(job: JobStatus) -> list[Markup | None]:
    rows = [
        (name, *map(number, (each.mean, each.min, each.max)), each.count)
        for name, each in list(job.metrics.items())[:_ROWS]
    ]
    listing = table(("metric", "mean", "min", "max", "tasks"), rows)
    more = _more(len(job.metrics) - len(rows), "metrics")
    return [tag("h2", "Reported metrics"), listing, more] if rows else []


def _task_state(task: TaskStatus) -> Markup:
    return tag(
        "span",
        _state(task.state),
        task.joining and f" {joining(task.joining, task.steps_behind)}",
        " reconnecting" * task.reconnecting,
        " preemption notice" * task.has_preemption_notice,
    )


def _state(state: str) -> Markup:
    return tag("span", state, class_=f"state {state}")


def _more(count: int, what: str) -> Markup | None:
    return tag("p", f"{count:,} more {what}: see coordsvc status --json.") if count else None
