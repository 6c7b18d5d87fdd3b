"""Gives a state to readers in the background, so that training may go on to donate it.

They cannot read the state itself. A late read of a donated array raises, and on the CPU a NumPy
view of an array silently turns its donation into a copy.
"""

import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax

from coordsvc_client.jax._arrays.leaves import HostArray, Leaf, is_key
from coordsvc_client.jax._arrays.shards import to_host
from coordsvc_client.jax._arrays.snapshot import Snapshot
from coordsvc_client.jax._arrays.spanning import Box, box_of, spans


@dataclass(frozen=True)
class OwnShards:
    """Of an array that spans processes, in host memory. Just one process has each shard here."""

    shape: tuple[int, ...]
    """Of a shard."""
    shards: dict[Box, HostArray]

    @classmethod
    def of(cls, value: jax.Array) -> "OwnShards":
        data = _data_of(value)
        first = (each for each in data.addressable_shards if each.replica_id == 0)
        return cls(cls.shape_of(data), {box_of(x.index, data.shape): _copy(x.data) for x in first})

    @staticmethod
    def shape_of(value: jax.Array) -> tuple[int, ...]:
        data = _data_of(value)
        return tuple(data.sharding.shard_shape(data.shape))


class PrivateSnapshot(Snapshot):
    """Its values are in host memory of its own, though its leaves describe the original's.

    They are copied by the first who needs them, which is usually a reader's thread.
    """

    def __init__(self, original: Snapshot) -> None:
        vars(self).update(vars(original))
        self._original: Snapshot | None = original
        self._values = list(vars(self).pop("values"))
        self._leaves: list[Leaf] = []
        self._lock = threading.Lock()
        self.is_copied = False

    @property
    def values(self) -> list[Any]:
        self.copy()
        return self._values

    @property
    def nbytes(self) -> int:
        """It copies nothing."""
        return sum(getattr(each, "nbytes", 0) for each in self._values)

    def leaves(self) -> list[Leaf]:
        self.copy()
        return self._leaves

    def copy(self) -> None:
        with self._lock:
            if self._original is not None:
                self._leaves, self._original = self._original.leaves(), None
            for index, value in enumerate(() if self.is_copied else self._values):
                if isinstance(value, jax.Array):
                    self._values[index] = OwnShards.of(value) if spans(value) else _copy(value)
            self.is_copied = True


class Sharing:
    def __init__(self, held: Callable[[], Snapshot | None]) -> None:
        """`held` gives the worker's state, or None while that may be donated."""
        self._held = held
        self._lock = threading.Lock()
        self._in_use: list[tuple[weakref.ref[Snapshot], weakref.ref[PrivateSnapshot]]] = []

    def snapshot(self) -> Snapshot | None:
        """Readers of one state share one. It costs nothing unless it is read or kept."""
        with self._lock:
            if (state := self._held()) is None:
                return None
            self._in_use = [each for each in self._in_use if each[1]() is not None]
            for original, private in self._in_use:
                if original() is state and (found := private()) is not None:
                    return found
            made = PrivateSnapshot(state)
            self._in_use.append((weakref.ref(state), weakref.ref(made)))
            return made

    def before_donating(self) -> list[Callable[[], None]]:
        """What must be done first. Earlier states count too, as a step may pass arrays on."""
        with self._lock:
            alive = (private() for _, private in self._in_use)
            return [each.copy for each in alive if each is not None and not each.is_copied]


def _copy(value: jax.Array) -> HostArray:
    host = to_host(value)
    return host if host.flags.owndata else host.copy()


def _data_of(value: jax.Array) -> jax.Array:
    return jax.random.key_data(value) if is_key(value) else value
