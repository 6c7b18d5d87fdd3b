"""The records as rows of a name and bytes, which is how both durable stores hold them.

A row's name is a JSON array of the job's name and the record's key.
"""

import json
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from coordsvc.core import Write
from coordsvc.core.persistence.records import Record, RecordKey
from coordsvc.store import codec

_to_json = json.JSONEncoder(separators=(",", ":")).encode


class Changes(NamedTuple):
    """The net effect of some writes, to be applied in this order."""

    forgotten_jobs: list[str]
    erased: list[str]
    rows: dict[str, bytes]


def net_changes(writes: Sequence[Write]) -> Changes:
    forgotten: dict[str, None] = {}
    latest: dict[str, dict[RecordKey, Record | None]] = {}
    for job, key, record in writes:
        if key is None:
            forgotten[job] = None
            latest.pop(job, None)
        else:
            latest.setdefault(job, {})[key] = record
    changes = Changes(list(forgotten), [], {})
    for job, records in latest.items():
        for key, record in records.items():
            if record is None:
                changes.erased.append(_to_json([job, *key]))
            else:
                changes.rows[_to_json([job, *key])] = codec.encode(record)
    return changes


def job_prefix(job: str) -> str:
    """The names of that job's rows, and no others, start with it."""
    return f"[{_to_json(job)},"


def job_of(name: str) -> str:
    job: str = json.loads(name)[0]
    return job


def records_by_job(rows: Iterable[tuple[str, bytes]]) -> dict[str, list[Record]]:
    """Raises `ValueError`."""
    jobs: dict[str, list[Record]] = {}
    for name, data in rows:
        jobs.setdefault(job_of(name), []).append(codec.decode(data))
    return jobs
