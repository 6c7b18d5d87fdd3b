"""`Loader`: each step's batches, read ahead."""

import asyncio
import atexit
import copy
import threading
import weakref
from collections import deque
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sized
from concurrent.futures import Future
from itertools import islice
from typing import Any, Generic, Protocol, TypeVar

from coordsvc_client import InvalidRequest
from coordsvc_client.jax._arguments import whole
from coordsvc_client.jax._executor import JaxThread

_Batch = TypeVar("_Batch", covariant=True)


class _Indexable(Protocol[_Batch]):
    def __getitem__(self, index: int, /) -> _Batch: ...


class _Step(Protocol):
    @property
    def index(self) -> int: ...

    def shards(self, n: int) -> range: ...


class Loader(Generic[_Batch]):
    """Deals out a data set whose items are batches, `shards` of them to a step.

    `dataset` is anything indexable, such as a Grain `MapDataset` or a list. An item must depend
    only on its index. One thread reads this member's batches, up to `prefetch` steps ahead.
    """

    def __init__(self, dataset: _Indexable[_Batch], shards: int, prefetch: int = 2) -> None:
        if not hasattr(type(dataset), "__getitem__"):
            raise InvalidRequest(
                f"dataset must be indexable, and a {type(dataset).__name__} is not; an iterator "
                "cannot repeat a step or skip to one, so give a list or a Grain MapDataset"
            )
        if isinstance(dataset, Mapping) and isinstance(next(iter(dataset), 0), str):
            raise InvalidRequest(
                f"dataset[0] must be the first batch, but it is a {type(dataset).__name__} with "
                f"keys such as {list(islice(dataset, 3))!r:.60}; give a list of batches"
            )
        self._dataset = dataset
        self._shards = whole(shards, "shards", 1, 2**32 - 1)
        self._prefetch = whole(prefetch, "prefetch", 0, 10_000)
        self._reader = _Reader(dataset)
        self._was_accumulated = False
        self._outlines: dict[tuple[bytes, ...], tuple[Any, list[Any], list[Any]]] = {}
        """What `accumulate`'s function gave in replays, less the values."""

    def __call__(self, step: _Step) -> "Batches[_Batch]":
        """This member's shards, each with a copy of `dataset[step.index * shards + shard]`.

        Iterate it with `for` under `train_sync`, and with `async for` under `train`.
        """
        if not hasattr(step, "shards"):
            raise InvalidRequest(f"call a Loader with step_fn's step, not with {step!r:.60}")
        return self._batches(step.index, step.shards(self._shards))

    def _batches(self, step: int, shards: range) -> "Batches[_Batch]":
        end = step + 1 + self._prefetch
        # Grain wraps around at the end, so waiting for an IndexError would not do.
        if isinstance(self._dataset, Sized) and not isinstance(self._dataset, Mapping):
            length = len(self._dataset)
            if step >= (enough := length // self._shards):
                raise InvalidRequest(
                    f"the data set has ended: its {length:,} batches last for {enough:,} steps of "
                    f"{self._shards} shards, and step {step:,} needs more; train for fewer steps, "
                    "or repeat the data set. A Loader goes by step.index, so it does not suit an "
                    "evaluation: there, index the batches by step.shards(n)"
                )
            end = min(end, enough)
        self._reader.plan(at * self._shards + shard for at in range(step, end) for shard in shards)
        return Batches(self._reader, step * self._shards, shards)

    def __repr__(self) -> str:
        kind = type(self._dataset).__name__
        return f"Loader(<{kind}>, shards={self._shards}, prefetch={self._prefetch})"


class Batches(Generic[_Batch]):
    """One member's pairs of shard and batch, in one step."""

    def __init__(self, reader: "_Reader", first: int, shards: range) -> None:
        self._reader = reader
        self._first = first
        self._shards = shards

    def __iter__(self) -> Iterator[tuple[int, _Batch]]:
        for shard in self._shards:
            yield shard, self._reader.take(self._first + shard).result()

    async def __aiter__(self) -> AsyncIterator[tuple[int, _Batch]]:
        for shard in self._shards:
            yield shard, await asyncio.wrap_future(self._reader.take(self._first + shard))


class _Reader:
    """One item at a time, since a data set need not be thread-safe. Its thread ends when idle."""

    def __init__(self, dataset: _Indexable[Any]) -> None:
        self._dataset = dataset
        self._lock = threading.Lock()
        self._planned: dict[int, Future[Any]] = {}
        self._ahead: deque[tuple[int, Future[Any]]] = deque()
        self._awaited: deque[tuple[int, Future[Any]]] = deque()
        self._working = False
        _readers.add(self)

    def plan(self, indices: Iterable[int]) -> None:
        """Reads these in order, and forgets all others."""
        with self._lock:
            self._planned = {index: self._planned.get(index) or Future() for index in indices}
            self._ahead = deque(self._planned.items())
            self._wake()

    def take(self, index: int) -> Future[Any]:
        """Hands each read out once, so a retry never sees what an earlier attempt did to it."""
        with self._lock:
            item = self._planned.pop(index, None) or Future()
            if not item.done():
                self._awaited.append((index, item))
                self._wake()
            return item

    def _wake(self) -> None:
        if not self._working and (self._awaited or self._ahead):
            JaxThread(target=self._work, name="coordsvc-loader", daemon=True).start()
            self._working = True

    def _work(self) -> None:
        while True:
            with self._lock:
                if not (queue := self._awaited or self._ahead):
                    self._working = False
                    return
                index, item = queue.popleft()
            if not item.done() and item.set_running_or_notify_cancel():
                try:
                    item.set_result(self._read(index))
                except BaseException as error:
                    error.add_note(f"The Loader was reading and copying dataset[{index}].")
                    item.set_exception(error)

    def _read(self, index: int) -> Any:
        try:
            # A list gives the same object each time, which step_fn may change or donate.
            return copy.deepcopy(self._dataset[index])
        except StopIteration as error:  # An asyncio future refuses it, and would never finish.
            raise RuntimeError("the data set raised StopIteration") from error


_readers: weakref.WeakSet[_Reader] = weakref.WeakSet()


@atexit.register
def _stop_reading() -> None:
    """This runs before the wait for every `JaxThread`, which was registered earlier."""
    for reader in list(_readers):
        reader.plan(())
