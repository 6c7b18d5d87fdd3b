"""Timeouts of this round that a late task has yet to hear of.

Without them, its arrival at a use that timed out would count toward the next use of that name.
"""

from collections.abc import Iterable
from dataclasses import replace

from coordsvc.core.gathering import Context
from coordsvc.core.records import MissedTimeoutRecord
from coordsvc_proto import limits
from coordsvc_proto.messages import Error
from coordsvc_proto.taskset import TaskSet

BarrierKey = tuple[str, TaskSet | None]


class MissedTimeouts:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._records: dict[int, MissedTimeoutRecord] = {}
        self._ids: dict[BarrierKey, list[int]] = {}
        self._last_id = 0

    def add(self, key: BarrierKey, error: Error) -> None:
        record = MissedTimeoutRecord(self._last_id + 1, *key, error, untold=error.missing)
        self.restore([record])
        self._context.scope.store(("missed", record.id), record)
        if len(self._records) > limits.MAX_MISSED_TIMEOUTS:
            oldest = next(iter(self._records.values()))
            self._forget(oldest)
            limit = f"MAX_MISSED_TIMEOUTS = {limits.MAX_MISSED_TIMEOUTS:,}"
            for task_id in oldest.untold:
                self._context.drop_out(
                    self._context.roster.clients[task_id],
                    f"it is behind by more timeouts than the limit {limit}",
                )

    def tell(self, key: BarrierKey, task_id: int) -> Error | None:
        """The error of the oldest use of this barrier that the task missed, once."""
        for record_id in self._ids.get(key, ()):
            record = self._records[record_id]
            if task_id in record.untold:
                if untold := record.untold - TaskSet.of([task_id]):
                    self._records[record_id] = replace(record, untold=untold)
                    self._context.scope.store(("missed", record_id), self._records[record_id])
                else:
                    self._forget(record)
                return record.error
        return None

    def clear(self) -> None:
        for record in list(self._records.values()):
            self._forget(record)

    def restore(self, records: Iterable[MissedTimeoutRecord]) -> None:
        for record in sorted(records, key=lambda record: record.id):
            self._records[record.id] = record
            self._ids.setdefault((record.name, record.tasks), []).append(record.id)
            self._last_id = record.id

    def _forget(self, record: MissedTimeoutRecord) -> None:
        key = (record.name, record.tasks)
        del self._records[record.id]
        self._ids[key].remove(record.id)
        if not self._ids[key]:
            del self._ids[key]
        self._context.scope.store(("missed", record.id), None)
