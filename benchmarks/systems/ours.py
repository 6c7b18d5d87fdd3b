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
    client = await _connected_async(address, task, tasks)
    await client.begin_loop()

    async def barrier(_: int) -> None:
        _all_passed(await client.barrier("end_loop"), tasks)

    return barrier


def join_rounds(address: str, task: int, tasks: int) -> Barrier:
    rounds = _connected(address, task, tasks).loop()
    rnd = next(rounds)

    def one_round(_: int) -> None:
        nonlocal rnd
        _all_passed(rnd.end(retry_unless_ok=True), tasks)
        rnd = next(rounds)

    return one_round


async def join_rounds_async(address: str, task: int, tasks: int) -> AsyncBarrier:
    rounds = (await _connected_async(address, task, tasks)).loop()
    rnd = await anext(rounds)

    async def one_round(_: int) -> None:
        nonlocal rnd
        _all_passed(await rnd.end(retry_unless_ok=True), tasks)
        rnd = await anext(rounds)

    return one_round


def join_survivor(address: str, task: int, tasks: int, heartbeat: float | None) -> Census:
    client = _in_a_round(address, task, tasks)
    return lambda: len(client.barrier("end_loop").members)


def _in_a_round(address: str, task: int, tasks: int) -> coordsvc_client.SyncClient:
    client = _connected(address, task, tasks)
    client.begin_loop()
    return client


def _connected(address: str, task: int, tasks: int) -> coordsvc_client.SyncClient:
    job = os.environ.get("COORDSVC_JOB", JOB)  # A launcher reports exits under its own name.
    connection = coordsvc_client.connect_sync(address, job=job, task_id=task, num_tasks=tasks)
    alive.append(connection)
    return connection.__enter__()


async def _connected_async(address: str, task: int, tasks: int) -> coordsvc_client.Client:
    connection = coordsvc_client.connect(address, job=JOB, task_id=task, num_tasks=tasks)
    alive.append(connection)
    return await connection.__aenter__()


def _all_passed(release: coordsvc_client.Release, tasks: int) -> None:
    if len(release.members) != tasks:
        raise RuntimeError(f"only {len(release.members)} of {tasks} tasks passed a barrier")
