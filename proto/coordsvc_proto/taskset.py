"""Sets of task ids, held as ranges so that their size follows the gaps and not the members."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice

_RANGES_SHOWN = 12


@dataclass(frozen=True, slots=True)
class TaskSet:
    bounds: tuple[int, ...] = ()
    """Start, stop, start, stop...: strictly increasing, so equal sets have equal bounds."""

    @staticmethod
    def of(ids: Iterable[int]) -> "TaskSet":
        bounds: list[int] = []
        for task_id in sorted(ids):
            if bounds and task_id <= bounds[-1]:
                bounds[-1] = task_id + 1
            else:
                bounds += (task_id, task_id + 1)
        return TaskSet(tuple(bounds))

    @staticmethod
    def below(stop: int) -> "TaskSet":
        return TaskSet((0, stop) if stop else ())

    def ranges(self) -> Iterator[range]:
        return map(range, self.bounds[::2], self.bounds[1::2])

    def __iter__(self) -> Iterator[int]:
        return chain.from_iterable(self.ranges())

    def __len__(self) -> int:
        return sum(self.bounds[1::2]) - sum(self.bounds[::2])

    def __bool__(self) -> bool:
        return bool(self.bounds)

    def __contains__(self, task_id: int) -> bool:
        return bisect_right(self.bounds, task_id) % 2 == 1

    def count(self, ids: Iterable[int]) -> int:
        """How many of them it holds."""
        bounds = self.bounds
        return sum([bisect_right(bounds, task_id) % 2 for task_id in ids])

    def __or__(self, other: "TaskSet") -> "TaskSet":
        return self._combine(other, lambda here, there: here or there) if other else self

    def __and__(self, other: "TaskSet") -> "TaskSet":
        return self._combine(other, lambda here, there: here and there)

    def __sub__(self, other: "TaskSet") -> "TaskSet":
        return self._combine(other, lambda here, there: here and not there) if other else self

    def _combine(self, other: "TaskSet", keep: Callable[[bool, bool], bool]) -> "TaskSet":
        bounds: list[int] = []
        for edge in sorted({*self.bounds, *other.bounds}):
            if keep(edge in self, edge in other) != (len(bounds) % 2 == 1):
                bounds.append(edge)
        return TaskSet(tuple(bounds))

    def __str__(self) -> str:
        """For messages: "task 3", "tasks 0-2, 7". Stays one line however ragged the set."""
        count = len(self)
        if count == 0:
            return "no task"
        shown = list(islice(self.ranges(), _RANGES_SHOWN))
        text = ", ".join(f"{ids[0]}-{ids[-1]}" if len(ids) > 1 else f"{ids[0]}" for ids in shown)
        if hidden := count - sum(map(len, shown)):
            text += f" and {hidden} more"
        return f"task {text}" if count == 1 else f"tasks {text}"


NO_TASKS = TaskSet()


def group_of(task_id: int, group_size: int) -> range:
    """The ids of that task's group, its own included."""
    first = task_id - task_id % group_size
    return range(first, first + group_size)
