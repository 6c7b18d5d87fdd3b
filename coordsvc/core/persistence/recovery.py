"""Rebuilds a job from its stored records."""

from collections.abc import Callable, Collection
from typing import TypeVar

from coordsvc.core.jobs.client import Client
from coordsvc.core.jobs.job import Job
from coordsvc.core.persistence import records as r
from coordsvc.core.world import Scope

_R = TypeVar("_R")


def restore_job(scope: Scope, records: Collection[r.Record], expire: Callable[[], None]) -> Job:
    def of_kind(kind: type[_R]) -> list[_R]:
        return [record for record in records if isinstance(record, kind)]

    (header,) = of_kind(r.JobRecord)
    scope.write_marks.restore(of_kind(r.SpanRecord))
    job = Job(scope, header, expire)
    grace = scope.world.timing.recovery_grace
    cause = f"it did not reconnect within {grace:g} s of the coordinator's restart"
    for record in of_kind(r.ClientRecord):
        client = Client.restored(record)
        job.adopt(client)
        if client.presence is r.Presence.PRESENT:
            job.disconnect(client, grace, cause)
    (last_round,) = of_kind(r.RoundRecord) or [r.RoundRecord()]
    job.roster.restore(last_round)
    job.ledger.restore(of_kind(r.AnswerRecord), job.roster.clients)
    job.keys.restore(of_kind(r.KeyRecord))
    job.barriers.setup.restore(of_kind(r.SetupRecord))
    for pending in (job.barriers.in_round.missed, job.barriers.side.unclaimed):
        pending.restore(of_kind(r.OutcomeRecord), of_kind(r.ToldRecord))
    job.barriers.side.restore(of_kind(r.SideArrivalRecord))
    return job
