"""Sums arrays around a ring of TCP connections.

Each array is cut into one chunk a member. A chunk goes once around the ring, collecting each
member's part, and then once more, to be copied. So a member sends under twice its data, however
many they are, and all get the same bits, since each total is computed only once.
"""

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing

import jax.numpy as jnp
import numpy as np

from coordsvc_client.jax._arrays.buffers import Buffers
from coordsvc_client.jax._arrays.leaves import HostArray, bytes_of
from coordsvc_client.jax._errors import StepAborted
from coordsvc_client.jax._mesh.links import Link, Patience
from coordsvc_client.jax._mesh.senders import InlineSender, ThreadSender

# Large arrays go a block at a time, so that a total is passed on while it is in the CPU's cache.
_CHUNK_BYTES = 4 << 20
# A chunk goes in pieces, so that one is on the wire while another is being added.
_PIECE_BYTES = 1 << 20
_THREAD_FROM_BYTES = 4 << 20
_HEADER = struct.Struct("!Q16s")
_END_OF_STEP = bytes(16)

_Block = list[tuple[HostArray, HostArray]]
"""Parts of this member's arrays, each with the place for its total."""


class Ring:
    """Lasts for as long as its members stay the same and every step commits."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size
        self.outgoing: Link | None = None
        self.incoming: Link | None = None
        self._unread_end: int | None = None
        self._buffers = Buffers()

    def reduce(
        self,
        arrays: Sequence[HostArray],
        divisor: int,
        label: tuple[int, bytes],
        patience: Patience,
    ) -> list[HostArray]:
        """The members' totals of these flat arrays, divided. `label` is the round and a digest.

        Raises `Disagreement` if the last member's label is another.
        """
        totals = [self._buffers.like(each) for each in arrays]
        if self.outgoing is None:
            for total, array in zip(totals, arrays, strict=True):
                total[...] = array
            return totals
        incoming = self._catch_up(patience)
        large = sum(each.nbytes for each in arrays) >= _THREAD_FROM_BYTES
        sender = (ThreadSender if large else InlineSender)(self.outgoing, patience)
        sender.queue(memoryview(_HEADER.pack(*label)))
        heard = memoryview(bytearray(_HEADER.size))
        # Overflow and NaN pass in silence, as they do in JAX.
        with closing(sender), np.errstate(all="ignore"):
            for number, block in enumerate(self._blocks(arrays, totals)):
                for own, _ in self._pieces(block, 0):
                    sender.queue(bytes_of(np.asarray(own, _accumulator(own))))
                if number == 0:
                    sender.fill(heard, incoming)
                    if (theirs := _HEADER.unpack(heard)) != label:
                        raise Disagreement(incoming.peer, finished=theirs[1] == _END_OF_STEP)
                for due in self._exchange(block, divisor, sender.queue):
                    sender.fill(due, incoming)
            sender.flush()
        return totals

    def end_step(self, round_number: int, patience: Patience) -> None:
        """Tells the next member that no sum follows, so that it never waits for one in vain.

        The last member's word is read only in the next step. Waiting for it here would keep a
        healthy member from the vote, and get it excluded along with a stuck one.
        """
        self._buffers.sweep()
        if self.outgoing is not None:
            self._catch_up(patience)
            self.outgoing.send(_HEADER.pack(round_number, _END_OF_STEP), patience)
            self._unread_end = round_number

    def close(self) -> None:
        """Ends the neighbours' waits, and theirs in turn."""
        for link in (self.outgoing, self.incoming):
            if link is not None:
                link.close()

    def _catch_up(self, patience: Patience) -> Link:
        link, ended, self._unread_end = self.incoming, self._unread_end, None
        assert link is not None
        if ended is not None:
            heard = link.receive(_HEADER.size, patience)
            if heard != _HEADER.pack(ended, _END_OF_STEP):
                raise StepAborted(f"{link.peer} left a call of step.sum unfinished")
        return link

    def _exchange(
        self, block: _Block, divisor: int, pass_on: Callable[[memoryview], None]
    ) -> Iterator[memoryview]:
        """Yields each buffer to be filled from the ring, then queues what is to be passed on."""
        for hop in range(1, self.size):
            for own, total in self._pieces(block, hop):
                wide = _accumulator(own)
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

    def _blocks(self, arrays: Sequence[HostArray], totals: Sequence[HostArray]) -> Iterator[_Block]:
        """At least one, even of nothing."""
        block: _Block = []
        size, limit = 0, _CHUNK_BYTES * self.size
        for array, total in zip(arrays, totals, strict=True):
            stride = limit // array.itemsize
            for start in range(0, array.size, stride):
                if size >= limit:
                    yield block
                    block, size = [], 0
                block.append((array[start : start + stride], total[start : start + stride]))
                size += block[-1][0].nbytes
        yield block

    def _pieces(self, block: _Block, hop: int) -> Iterator[tuple[HostArray, HostArray]]:
        """Of the chunks that began `hop` members back."""
        chunk = (self.rank - hop) % self.size
        for array, total in block:
            start, stop = (array.size * each // self.size for each in (chunk, chunk + 1))
            stride = _PIECE_BYTES // array.itemsize
            for offset in range(start, stop, stride):
                piece = slice(offset, min(offset + stride, stop))
                yield array[piece], total[piece]


class Disagreement(Exception):
    """The last member has summed something else, or has finished its step without this sum."""

    def __init__(self, peer: str, *, finished: bool) -> None:
        self.peer = peer
        self.finished = finished


def _accumulator(array: HostArray) -> np.dtype[np.generic]:
    narrow = array.itemsize < 4 and jnp.issubdtype(array.dtype, jnp.floating)
    return np.dtype(np.float32) if narrow else array.dtype
