"""Sums arrays around a ring of TCP connections.

Each array is cut into one chunk a member. A chunk goes once around the ring, collecting each
member's part, and then once more, to be copied. So a member sends under twice its data, however
many they are, and all get the same bits, since each total is computed only once.
"""

import struct
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from functools import cache
from itertools import chain

import jax.numpy as jnp
import numpy as np

from coordsvc_client.jax._arrays.buffers import Buffers
from coordsvc_client.jax._arrays.leaves import HostArray, bytes_of
from coordsvc_client.jax._arrays.shards import Flat
from coordsvc_client.jax._errors import StepAborted
from coordsvc_client.jax._mesh.links import Link, WaitLimit
from coordsvc_client.jax._mesh.senders import InlineSender, SenderThread, ThreadSender

# Large arrays go a block at a time, so that a total is passed on while it is in the CPU's cache.
_CHUNK_BYTES = 4 << 20
# A chunk goes in pieces, so that one is on the wire while another is being added.
_PIECE_BYTES = 1 << 20
_THREAD_FROM_BYTES = 4 << 20
_HEADER = struct.Struct("!Q16s")
_END_OF_STEP = bytes(16)

_Block = list[tuple[Flat, HostArray]]
"""Parts of this member's arrays, each with the place for its total."""
_Progress = Callable[[Sequence[HostArray]], None]
"""Is given the totals that are complete, whenever there are more while the sum goes on."""


class Ring:
    """Its calls take turns, since one that was given up may still be running."""

    def __init__(self) -> None:
        self.rank, self.size = 0, 1
        self.outgoing: Link | None = None
        self.incoming: Link | None = None
        self._unread_end: int | None = None
        self._lock = threading.Lock()
        self._buffers = Buffers()
        self._sender_thread = SenderThread()

    def form(self, rank: int, size: int, outgoing: Link | None, incoming: Link | None) -> None:
        """Before each step. A link that it has had before must have carried only whole steps."""
        with self._lock:
            self._buffers.begin_step()
            if incoming is not self.incoming:
                self._unread_end = None
            self.rank, self.size, self.outgoing, self.incoming = rank, size, outgoing, incoming

    def reduce(
        self,
        arrays: Iterable[Flat],
        divisor: int,
        label: tuple[int, bytes],
        limit: WaitLimit,
        progress: _Progress = lambda totals: None,
    ) -> list[HostArray]:
        """The members' totals of these arrays, divided. `label` is the round and a digest.

        It asks for each array only when it gets there, and lets go of it afterwards.
        Raises `Disagreement` if the last member's label is another.
        """
        with self._lock:
            limit.check()
            return self._reduce(arrays, divisor, label, limit, progress)

    def end_step(self, round_number: int, limit: WaitLimit) -> None:
        """Tells the next member that no sum follows, so that it never waits for one in vain.

        The last member's word is read only in the next step. Waiting for it here would keep a
        healthy member from the vote, and get it excluded along with a stuck one.
        """
        with self._lock:
            limit.check()
            if self.outgoing is not None:
                self._catch_up(limit)
                self.outgoing.send(_HEADER.pack(round_number, _END_OF_STEP), limit)
                self._unread_end = round_number

    def can_end_step_at_once(self) -> bool:
        """There is nothing to read first, and room to send."""
        if self._unread_end is not None or self._lock.locked():
            return False
        return self.outgoing is None or self.outgoing.has_room()

    def traffic(self) -> int | None:
        """A count that grows while a sum moves bytes, or None between sums. For any thread."""
        outgoing, incoming = self.outgoing, self.incoming
        if not (outgoing and incoming and self._lock.locked()):
            return None
        return outgoing.sent + incoming.received

    def close(self) -> None:
        self._sender_thread.close()

    def _reduce(
        self,
        arrays: Iterable[Flat],
        divisor: int,
        label: tuple[int, bytes],
        limit: WaitLimit,
        progress: _Progress,
    ) -> list[HostArray]:
        totals: list[HostArray] = []
        if self.size == 1:
            for array in arrays:
                totals.append(self._buffers.take(array.size, array.dtype))
                np.concatenate(array.pieces, out=totals[-1])
            return totals
        assert self.outgoing is not None
        incoming = self._catch_up(limit)
        sender: InlineSender | ThreadSender
        blocks = self._blocks(arrays, totals)
        blocks = chain(iter([next(blocks)]), blocks)  # A small sum now has all its totals.
        if sum(each.nbytes for each in totals) < _THREAD_FROM_BYTES:
            sender = InlineSender(self.outgoing, limit)
        else:
            sender = ThreadSender(self.outgoing, limit, self._sender_thread)
        sender.queue(memoryview(_HEADER.pack(*label)))
        heard, reported = memoryview(bytearray(_HEADER.size)), 0
        # Overflow and NaN pass in silence, as they do in JAX.
        with closing(sender), np.errstate(all="ignore"):
            for number, (block, complete) in enumerate(blocks):
                for own, _ in self._pieces(block, 0):
                    sender.queue(bytes_of(np.asarray(own, _accumulator(own.dtype))))
                if number == 0:
                    sender.fill(heard, incoming)
                    if (theirs := _HEADER.unpack(heard)) != label:
                        raise Disagreement(incoming.peer, finished=theirs[1] == _END_OF_STEP)
                for due in self._exchange(block, divisor, sender.queue):
                    sender.fill(due, incoming)
                if complete > reported:
                    progress(totals[: (reported := complete)])
            sender.flush()
        return totals

    def _catch_up(self, limit: WaitLimit) -> Link:
        link, ended, self._unread_end = self.incoming, self._unread_end, None
        assert link is not None
        if ended is not None:
            heard = link.receive(_HEADER.size, limit)
            if heard != _HEADER.pack(ended, _END_OF_STEP):
                raise StepAborted(f"{link.peer} left a call of step.sum unfinished")
        return link

    def _exchange(
        self, block: _Block, divisor: int, pass_on: Callable[[memoryview], None]
    ) -> Iterator[memoryview]:
        """Yields each buffer to be filled from the ring, then queues what is to be passed on."""
        for hop in range(1, self.size):
            for own, total in self._pieces(block, hop):
                wide = _accumulator(own.dtype)
                partial = total if wide == own.dtype else np.empty(own.shape, wide)
                yield bytes_of(partial)
                np.add(partial, np.asarray(own, wide), out=partial)
                if hop == self.size - 1:
                    if divisor != 1:
                        partial /= divisor
                    if partial is not total:
                        total[...] = partial
                    partial = total
                pass_on(bytes_of(partial))
        for hop in range(self.size - 1):
            for _, total in self._pieces(block, hop):
                yield bytes_of(total)
                if hop < self.size - 2:
                    pass_on(bytes_of(total))

    def _blocks(
        self, arrays: Iterable[Flat], totals: list[HostArray]
    ) -> Iterator[tuple[_Block, int]]:
        """At least one, even of nothing, and how many totals are complete once it has gone round.

        It adds to `totals`. The last block completes none, since the caller is then given them all.
        """
        block: _Block = []
        size, most = 0, _CHUNK_BYTES * self.size
        for array in arrays:
            totals.append(total := self._buffers.take(array.size, array.dtype))
            stride = most // total.itemsize
            for start in range(0, array.size, stride):
                if size >= most:
                    yield block, len(totals) - 1
                    block, size = [], 0
                block.append((array.part(start, start + stride), total[start : start + stride]))
                size += block[-1][1].nbytes
        yield block, 0

    def _pieces(self, block: _Block, hop: int) -> Iterator[tuple[HostArray, HostArray]]:
        """Of the chunks that began `hop` members back."""
        chunk = (self.rank - hop) % self.size
        for array, total in block:
            start, stop = (array.size * each // self.size for each in (chunk, chunk + 1))
            stride = _PIECE_BYTES // total.itemsize
            for offset in range(start, stop, stride):
                end = min(offset + stride, stop)
                yield array.part(offset, end).whole(), total[offset:end]


class Disagreement(Exception):
    """The last member has summed something else, or has finished its step without this sum."""

    def __init__(self, peer: str, *, finished: bool) -> None:
        self.peer = peer
        self.finished = finished


@cache
def _accumulator(dtype: np.dtype[np.generic]) -> np.dtype[np.generic]:
    narrow = dtype.itemsize < 4 and jnp.issubdtype(dtype, jnp.floating)
    return np.dtype(np.float32) if narrow else dtype
