"""A store that lasts as long as its process."""

from collections.abc import Sequence

from coordsvc.core import Write
from coordsvc.core.persistence.records import Record, RecordKey
from coordsvc.store.base import Store


class MemoryStore(Store):
    def __init__(self) -> None:
        self._jobs: dict[str, dict[RecordKey, Record]] = {}

    def __str__(self) -> str:
        return "memory"

    async def load(self) -> dict[str, list[Record]]:
        return {job: list(records.values()) for job, records in self._jobs.items()}

    async def write(self, writes: Sequence[Write]) -> None:
        for job, key, record in writes:
            if key is None:
                self._jobs.pop(job, None)
            elif record is None:
                self._jobs.get(job, {}).pop(key, None)
            else:
                self._jobs.setdefault(job, {})[key] = record
