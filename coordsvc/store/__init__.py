"""Where a coordinator keeps what it has told its clients."""

from coordsvc.store.base import Store, StoreError
from coordsvc.store.memory import MemoryStore

__all__ = ["MemoryStore", "Store", "StoreError", "open_store"]


def open_store(spec: str) -> Store:
    """Opens the store that `--store` names."""
    if spec.strip() == "memory":
        return MemoryStore()
    raise StoreError(f"this release has no store {spec!r}; use --store memory")
