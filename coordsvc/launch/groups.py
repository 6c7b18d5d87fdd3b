"""Which tasks form a group."""

from collections.abc import Iterable, Mapping
from itertools import groupby

from coordsvc_proto.taskset import TaskSet


def group_of(task_id: int, group_size: int) -> range:
    first = task_id - task_id % group_size
    return range(first, first + group_size)


def by_group(task_ids: Iterable[int], group_size: int) -> list[list[int]]:
    return [list(ids) for _, ids in groupby(sorted(task_ids), lambda each: each // group_size)]


def with_mates(task_ids: Iterable[int], group_size: int) -> TaskSet:
    return TaskSet.of({mate for each in task_ids for mate in group_of(each, group_size)})


def misfit(sizes: Mapping[str, int | None], name: str, group_size: int) -> str | None:
    """What is wrong with the first of these sizes that would split a group, and the remedy."""
    for what, size in sizes.items():
        if size and size % group_size:
            below = size - size % group_size
            choices = f"{below} or " * bool(below) + str(below + group_size)
            return f"{what} {size} is no multiple of {name} {group_size}; give {choices}"
    return None
