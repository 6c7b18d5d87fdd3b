"""Whether a new client may join a job."""

from coordsvc.core.persistence.records import Sizes
from coordsvc_proto.checks import Invalid
from coordsvc_proto.messages import Hello


def declared_sizes(hello: Hello, task_id: int) -> Sizes:
    """The sizes that a job takes from its first task."""
    if hello.num_tasks is None:
        raise Invalid(
            f"task {task_id} is the first of job {hello.job!r}, so it must give the job's size; "
            "pass num_tasks, or set COORDSVC_NUM_TASKS"
        )
    sizes = Sizes(hello.num_tasks, hello.min_tasks or 1, hello.max_tasks or hello.num_tasks)
    if not sizes.min_tasks <= sizes.num_tasks <= sizes.max_tasks:
        raise Invalid(
            f"min_tasks = {sizes.min_tasks}, num_tasks = {sizes.num_tasks} and "
            f"max_tasks = {sizes.max_tasks} are out of order; give min <= num <= max"
        )
    return sizes


def check_fit(hello: Hello, task_id: int, sizes: Sizes, how_to_free: str) -> None:
    for name in ("num_tasks", "min_tasks", "max_tasks"):
        given, declared = getattr(hello, name), getattr(sizes, name)
        if given not in (None, declared):
            raise Invalid(
                f"task {task_id} has {name} = {given}, but job {hello.job!r} has "
                f"{name} = {declared}; to join it, give the same. For a new job, {how_to_free}"
            )
    if task_id >= sizes.max_tasks:
        raise Invalid(
            f"task_id is {task_id}, but job {hello.job!r} has max_tasks = {sizes.max_tasks}; "
            "ids count from 0, and stay below it"
        )
