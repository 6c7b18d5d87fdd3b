"""A run's time, and waiting for what other processes do."""

import asyncio
import time
from collections.abc import Callable

POLL_INTERVAL = 0.01


class Clock:
    """Seconds since the run began. All processes of a machine share the monotonic clock."""

    def __init__(self) -> None:
        self.origin = time.monotonic()

    def __call__(self) -> float:
        return time.monotonic() - self.origin

    def at(self, wall_time: float) -> float:
        return self() - (time.time() - wall_time)


async def until(
    condition: Callable[[], object], seconds: float, interval: float = POLL_INTERVAL
) -> bool:
    """Says whether the condition came true in time."""
    deadline = time.monotonic() + seconds
    while not condition():
        if (left := deadline - time.monotonic()) <= 0:
            return False
        await asyncio.sleep(min(interval, left))
    return True
