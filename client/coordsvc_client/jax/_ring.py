"""Sums arrays around a ring of TCP connections.

Each array is cut into one chunk a member. A chunk goes once around the ring, collecting each
member's part, and then once more, to be copied. So a member sends under twice its data, however
many they are, and all get the same bits, since each total is computed only once.
"""

import struct
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait

import jax.numpy as jnp
import numpy as np

from coordsvc_client.jax._errors import StepAborted
from coordsvc_client.jax._leaves import HostArray, bytes_of, empty
from coordsvc_client.jax._links import Link, Patience, await_links

# Small enough to be added and passed on while it is in the CPU's cache.
_PIECE_BYTES = 1 << 19
_HEADER = struct.Struct("!Q16s")
_END_OF_STEP = bytes(16)


class Ring:
    """Lasts for as long as its members stay the same and every step commits."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size
        self.outgoing: Link | None = None
        self.incoming: Future[Link] = Future()
        self._unread_end: int | None = None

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
        totals = [empty(each.shape, each.dtype) for each in arrays]
        if self.size == 1:
            for total, array in zip(totals, arrays, strict=True):
                total[...] = array
            return totals
        assert self.outgoing is not None
        self.outgoing.send(_HEADER.pack(*label), patience)
        unsent = deque(
            bytes_of(np.asarray(arrays[index][piece], _accumulator(arrays[index])))
            for index, piece in self._pieces(arrays, 0)
        )
        incoming = self._catch_up(patience)
        if (heard := _HEADER.unpack(incoming.receive(_HEADER.size, patience))) != label:
            raise Disagreement(incoming.peer, finished=heard[1] == _END_OF_STEP)
        with np.errstate(all="ignore"):  # Overflow and NaN pass in silence, as they do in JAX.
            for due in self._exchange(arrays, totals, divisor, unsent):
                self._pump(unsent, incoming, due, patience)
        while unsent:
            self.outgoing.send(unsent.popleft(), patience)
        return totals

    def end_step(self, round_number: int, patience: Patience) -> None:
        """Tells the next member that no sum follows, so that it never waits for one in vain.

        The last member's word is read only in the next step. Waiting for it here would keep a
        healthy member from the vote, and get it excluded along with a stuck one.
        """
        if self.outgoing is not None:
            self._catch_up(patience)
            self.outgoing.send(_HEADER.pack(round_number, _END_OF_STEP), patience)
            self._unread_end = round_number

    def close(self) -> None:
        """Ends the neighbours' waits, and theirs in turn."""
        if self.outgoing is not None:
            self.outgoing.close()
        if self.incoming.done():
            self.incoming.result().close()

    def _catch_up(self, patience: Patience) -> Link:
        if self._unread_end is not None:
            link, ended, self._unread_end = self.incoming.result(), self._unread_end, None
            if link.receive(_HEADER.size, patience) != _HEADER.pack(ended, _END_OF_STEP):
                raise StepAborted(f"{link.peer} left a call of step.sum unfinished")
        elif not self.incoming.done():
            what = "the last member of the ring did not connect"
            patience.wait(lambda seconds: wait([self.incoming], seconds).done, what)
        return self.incoming.result()

    def _exchange(
        self,
        arrays: Sequence[HostArray],
        totals: Sequence[HostArray],
        divisor: int,
        unsent: deque[memoryview],
    ) -> Iterator[memoryview]:
        """Yields each buffer to be filled from the ring, then queues what is to be passed on."""
        for hop in range(1, self.size):
            for index, piece in self._pieces(arrays, hop):
                own, total = arrays[index][piece], totals[index][piece]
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
                unsent.append(bytes_of(partial))
        for hop in range(self.size - 1):
            for index, piece in self._pieces(arrays, hop):
                yield (buffer := bytes_of(totals[index][piece]))
                if hop < self.size - 2:
                    unsent.append(buffer)

    def _pieces(self, arrays: Sequence[HostArray], hop: int) -> Iterator[tuple[int, slice]]:
        """Of the chunks that began `hop` members back."""
        chunk = (self.rank - hop) % self.size
        for index, array in enumerate(arrays):
            start, stop = (array.size * each // self.size for each in (chunk, chunk + 1))
            stride = _PIECE_BYTES // _accumulator(array).itemsize
            for offset in range(start, stop, stride):
                yield index, slice(offset, min(offset + stride, stop))

    def _pump(
        self, unsent: deque[memoryview], incoming: Link, due: memoryview, patience: Patience
    ) -> None:
        """Fills `due`, and sends meanwhile, or the ring would jam once its buffers were full."""
        assert self.outgoing is not None
        while due:
            patience.check()
            sent = self.outgoing.send_some(unsent[0]) if unsent else 0
            if sent and (rest := unsent.popleft()[sent:]):
                unsent.appendleft(rest)
            received = incoming.receive_some(due)
            due = due[received:]
            if not sent and not received:
                await_links(patience, sending=self.outgoing if unsent else None, receiving=incoming)


class Disagreement(Exception):
    """The last member has summed something else, or has finished its step without this sum."""

    def __init__(self, peer: str, *, finished: bool) -> None:
        self.peer = peer
        self.finished = finished


def _accumulator(array: HostArray) -> np.dtype[np.generic]:
    narrow = array.itemsize < 4 and jnp.issubdtype(array.dtype, jnp.floating)
    return np.dtype(np.float32) if narrow else array.dtype
