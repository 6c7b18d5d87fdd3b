"""Whether a new client may join a job."""

from coordsvc.core.persistence.records import Sizes
from coordsvc_proto.checks import Invalid
from coordsvc_proto.messages import Hello

_COUNTS = ("num_tasks", "min_tasks", "max_tasks")


def declared_sizes(hello: Hello, task_id: int) -> Sizes:
    """The sizes that a job takes from its first task."""
    if hello.num_tasks is None:
        raise Invalid(
            f"task {task_id} is the first of job {hello.job!r}, so it must give the job's size; "
            "pass num_tasks, or set COORDSVC_NUM_TASKS"
        )
    least, most = hello.min_tasks or hello.group_size, hello.max_tasks or hello.num_tasks
    sizes = Sizes(hello.num_tasks, least, most, hello.group_size)
    for name in _COUNTS:
        if (count := getattr(sizes, name)) % sizes.group_size:
            raise Invalid(
                f"{name} = {count} is no multiple of group_size = {sizes.group_size}; "
                "give sizes that count whole groups"
            )
    if not sizes.min_tasks <= sizes.num_tasks <= sizes.max_tasks:
        raise Invalid(
            f"min_tasks = {sizes.min_tasks}, num_tasks = {sizes.num_tasks} and "
            f"max_tasks = {sizes.max_tasks} are out of order; give min <= num <= max"
        )
    return sizes


def check_fit(hello: Hello, task_id: int, sizes: Sizes, how_to_free: str) -> None:
    if hello.group_size != sizes.group_size:
        raise Invalid(
            f"task {task_id} has group_size = {hello.group_size}, but job {hello.job!r} has "
            f"group_size = {sizes.group_size}; to join it, give the same as group_size or "
            "COORDSVC_GROUP_SIZE, and upgrade a client that is from before groups. "
            f"For a new job, {how_to_free}"
        )
    for name in _COUNTS:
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
