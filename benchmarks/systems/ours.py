"""coordsvc's public client, with every setting at its default."""

import os
from asyncio import run as run

import coordsvc_client
from benchmarks.systems import AsyncBarrier, Barrier, Census, alive
from coordsvc_client._session.state import Session
from coordsvc_proto.messages import Hello

JOB = "bench"

attempts: list[None] = []
"""One for each stream opened. The client hides that a connection was refused or dropped."""
_stream_opened = Session.stream_opened


def _count_attempt(session: Session) -> Hello:
    attempts.append(None)
    return _stream_opened(session)


Session.stream_opened = _count_attempt  # type: ignore[method-assign, assignment]


def join(address: str, task: int, tasks: int) -> Barrier:
    client = _in_a_round(address, task, tasks)
    return lambda _: _all_passed(client.barrier("end_loop"), tasks)


async def join_async(address: str, task: int, tasks: int) -> AsyncBarrier:
    connection = coordsvc_client.connect(address, job=JOB, task_id=task, num_tasks=tasks)
    alive.append(connection)
    client = await connection.__aenter__()
    await client.begin_loop()

    async def barrier(_: int) -> None:
        _all_passed(await client.barrier("end_loop"), tasks)

    return barrier


def join_survivor(address: str, task: int, tasks: int, heartbeat: float | None) -> Census:
    client = _in_a_round(address, task, tasks)
    return lambda: len(client.barrier("end_loop").members)


def _in_a_round(address: str, task: int, tasks: int) -> coordsvc_client.SyncClient:
    job = os.environ.get("COORDSVC_JOB", JOB)  # A launcher reports exits under its own name.
    connection = coordsvc_client.connect_sync(address, job=job, task_id=task, num_tasks=tasks)
    alive.append(connection)
    client = connection.__enter__()
    client.begin_loop()
    return client


def _all_passed(release: coordsvc_client.Release, tasks: int) -> None:
    if len(release.members) != tasks:
        raise RuntimeError(f"only {len(release.members)} of {tasks} tasks passed a barrier")
