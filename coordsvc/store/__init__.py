"""Where a coordinator keeps what it has told its clients."""

from coordsvc.store.base import Deposed, Store, StoreError
from coordsvc.store.memory import MemoryStore
from coordsvc.store.spec import DEFAULT_STORE, parse_store

__all__ = ["DEFAULT_STORE", "Deposed", "MemoryStore", "Store", "StoreError", "parse_store"]
