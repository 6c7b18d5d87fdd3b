"""The client of a coordsvc coordinator: barriers that outlive the loss of a worker.

    async with coordsvc_client.connect() as client:
        async for rnd in client.loop(steps=1000, start=latest_saved_step):
            with rnd:
                ...
                await rnd.end()

`connect_sync` gives the same methods, blocking.
"""

from coordsvc_client._blocking import SyncClient, SyncRound
from coordsvc_client._client import Client
from coordsvc_client._connect import connect, connect_sync
from coordsvc_client._errors import (
    AccessDenied,
    BarrierMismatch,
    BarrierTimeout,
    CoordinationError,
    CoordinatorUnavailable,
    InvalidRequest,
    JobFailed,
    JobFinished,
    KeyExists,
    KeyTimeout,
    Preempted,
    Superseded,
    Unsynced,
)
from coordsvc_client._round import Round
from coordsvc_proto.membership import Release
from coordsvc_proto.net.credentials import TLS
from coordsvc_proto.status import JobStatus, MetricSummary, Sample, TaskStatus

__all__ = [
    "TLS",
    "AccessDenied",
    "BarrierMismatch",
    "BarrierTimeout",
    "Client",
    "CoordinationError",
    "CoordinatorUnavailable",
    "InvalidRequest",
    "JobFailed",
    "JobFinished",
    "JobStatus",
    "KeyExists",
    "KeyTimeout",
    "MetricSummary",
    "Preempted",
    "Release",
    "Round",
    "Sample",
    "Superseded",
    "SyncClient",
    "SyncRound",
    "TaskStatus",
    "Unsynced",
    "connect",
    "connect_sync",
]
