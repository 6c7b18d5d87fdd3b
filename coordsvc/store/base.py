"""What a store must do."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Sequence

from coordsvc.core import Write
from coordsvc.core.persistence.records import Record


class StoreError(Exception):
    """A store cannot be opened or written. The message gives the cause and the remedy."""


class Deposed(Exception):
    """Another coordinator may lead by now, so this one must say no more until it has loaded again.

    The write that raised it may have been stored, whole.
    """


class Store(ABC):
    """Its `str` says where it is. Call one method at a time, `watch` aside."""

    elects = False
    """Several coordinators may share it, and `load` waits until this one leads them."""

    @abstractmethod
    async def load(self) -> dict[str, list[Record]]:
        """Takes the store for this coordinator. Returns the records of every job, by its name."""

    @abstractmethod
    async def write(self, writes: Sequence[Write]) -> None:
        """Applies the writes in order, and all or none of them."""

    async def confirm(self) -> None:
        """Raises `Deposed` unless the store has been this coordinator's alone since `load`."""
        return

    async def watch(self) -> None:
        """Never returns, and raises `Deposed` when that is known without a write."""
        await asyncio.Event().wait()

    async def close(self) -> None:
        """Leaves it to the next coordinator."""
        return
