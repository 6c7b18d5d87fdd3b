"""The task on which a server's life depends."""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, TypeVar

_T = TypeVar("_T")


async def unless_it_ends(vital: asyncio.Task[None], work: Coroutine[Any, Any, _T]) -> _T:
    """Awaits `work`, or raises what `vital` has failed with."""
    task = asyncio.create_task(work)
    try:
        await asyncio.wait([task, vital], return_when=asyncio.FIRST_COMPLETED)
        if vital.done():
            vital.result()
        return task.result()
    finally:
        task.cancel()


async def stop(vital: asyncio.Task[None]) -> None:
    """Raises what it has failed with, if anything."""
    vital.cancel()
    await asyncio.wait([vital])
    with suppress(asyncio.CancelledError):
        vital.result()
