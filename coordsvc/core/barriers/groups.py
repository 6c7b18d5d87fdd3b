"""begin_loop in a job with groups: a task counts only while all of its group wait there."""

from coordsvc.core.barriers.base import Context
from coordsvc.core.barriers.begin_loop import BeginLoopBarrier
from coordsvc.core.jobs.client import OpenCall
from coordsvc_proto.taskset import TaskSet, group_of


class GroupedBeginLoop(BeginLoopBarrier):
    """Its tables name each group by its first task."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.counted = {}
        self._size = context.roster.sizes.group_size
        self._whole_since: dict[int, float] = {}
        self._incomplete: dict[int, dict[int, OpenCall]] = {}

    def add(self, *calls: OpenCall) -> None:
        super().add(*calls)
        for call in calls:
            task_id = call.client.id
            group = self._incomplete.setdefault(first := task_id - task_id % self._size, {})
            group[task_id] = call
            if len(group) == self._size:
                self.counted.update(self._incomplete.pop(first))
                self._whole_since[first] = self.context.scope.world.now

    def remove(self, call: OpenCall) -> None:
        super().remove(call)
        ids = group_of(call.client.id, self._size)
        if self._whole_since.pop(ids[0], None) is not None:
            self._incomplete[ids[0]] = {id_: self.counted.pop(id_) for id_ in ids}
        del self._incomplete[ids[0]][call.client.id]
        if not self._incomplete[ids[0]]:
            del self._incomplete[ids[0]]

    def vacate(self) -> list[OpenCall]:
        """Incomplete groups stay, with their timeouts running."""
        if not self._incomplete:
            self.counted.clear()
            self._whole_since.clear()
            return super().vacate()
        calls = list(self.counted.values())
        for call in calls:
            call.place = None
            self.remove(call)
        return calls

    def settle(self) -> None:
        super().settle()
        # A grace or a mismatch holds back the others' timeouts, but is not what these lack.
        if self.overdue and self._incomplete:
            uncounted = (call for id_, call in self.overdue.items() if id_ not in self.counted)
            self._fail([call for call in uncounted if not call.client.synced])

    def missing(self) -> TaskSet:
        return super().missing() | self._missing_mates()

    def explain(self) -> str:
        if not (missing := self._missing_mates()):
            return super().explain()
        stranded = TaskSet.of(id_ for first in self._stranded() for id_ in self._incomplete[first])
        return f"{super().explain()}; the groups of {stranded} lack {missing}"

    def _stranded(self) -> list[int]:
        """The incomplete groups that wait to be admitted. A synced one has stragglers instead."""
        return [first for first in self._incomplete if first not in self.context.roster.synced]

    def _missing_mates(self) -> TaskSet:
        groups = (group_of(first, self._size) for first in self._stranded())
        return TaskSet.of(id_ for ids in groups for id_ in ids if id_ not in self.waits)

    def _counted_since(self) -> float:
        return next(iter(self._whole_since.values()))

    def _steps_held(self) -> dict[int, int]:
        steps = super()._steps_held()
        groups = (group_of(first, self._size) for first in self._whole_since)
        return {ids[0]: min(steps[id_] for id_ in ids) for ids in groups}
