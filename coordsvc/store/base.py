"""What a store must do."""

from collections.abc import Sequence
from typing import Protocol

from coordsvc.core import Write
from coordsvc.core.records import Record


class StoreError(Exception):
    """A store cannot be opened or written. The message gives the cause and the remedy."""


class Store(Protocol):
    async def load(self) -> dict[str, list[Record]]:
        """The records of every job, by its name."""

    async def write(self, writes: Sequence[Write]) -> None:
        """Applies the writes in order, and all or none of them."""
