"""The weighted sum of the members' deltas, around a ring, encoded on every link.

Each chunk of rows goes once around, and each member decodes it, adds its own part in float32 and
encodes it again. The last member's bytes then go around unchanged, so all get the same bits.
Whoever rounds keeps what the rounding lost, so over time the sums lose nothing.
"""

import struct
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from coordsvc_client.jax._arrays.leaves import HostArray, bytes_of, empty
from coordsvc_client.jax._diloco.codecs import ROW, Codec
from coordsvc_client.jax._diloco.fragments import Rows
from coordsvc_client.jax._errors import StepAborted
from coordsvc_client.jax._lockstep.events import RoundBegan
from coordsvc_client.jax._mesh.links import Link, WaitLimit
from coordsvc_client.jax._mesh.senders import SenderThread, ThreadSender

# A piece is passed on only when it is whole, and on a slow link a larger one would idle the next.
_PIECE_ROWS = 256
_HEADER = struct.Struct("!QQ")
"""The round, and the weights that have been added so far."""


@dataclass(frozen=True)
class Delta:
    """One member's. A sum leaves it as it is, for a retry."""

    rows: Rows
    weight: int
    residual: HostArray | None

    def weighted(self, piece: slice) -> HostArray:
        values = self.rows.read(piece)
        values *= self.weight
        if self.residual is not None:
            values += self.residual[piece]
        return values


@dataclass(frozen=True)
class Total:
    weight: int
    encoded: HostArray

    def mean(self, codec: Codec) -> HostArray:
        mean = empty((len(self.encoded), ROW), np.float32)
        with np.errstate(all="ignore"):
            for piece in _pieces(0, len(mean)):
                np.divide(codec.decode(self.encoded[piece]), np.float32(self.weight), mean[piece])
        return mean


class WeightedSum:
    """One member's part in one sum."""

    def __init__(self, delta: Delta, codec: Codec, limit: WaitLimit) -> None:
        self.residual = np.empty((len(delta.rows), ROW), np.float32) if codec.is_lossy else None
        self._delta, self._codec, self._limit = delta, codec, limit
        self._total = np.empty((len(delta.rows), codec.row_bytes), np.uint8)

    def run(self, rnd: RoundBegan, outgoing: Link | None, incoming: Link | None) -> Total:
        # Overflow and NaN pass in silence, as they do in JAX.
        with np.errstate(all="ignore"):
            if len(rnd.members) == 1:
                for piece in self._chunk(rnd, 0):
                    self._total[piece] = self._encode(piece, self._delta.weighted(piece))
                return Total(self._delta.weight, self._total)
            assert outgoing is not None
            assert incoming is not None
            with (
                closing(SenderThread()) as thread,
                closing(ThreadSender(outgoing, self._limit, thread)) as sender,
            ):
                weight = self._add_up(rnd, sender, incoming)
                self._hand_round(rnd, sender, incoming)
                sender.flush()
        return Total(weight, self._total)

    def _add_up(self, rnd: RoundBegan, sender: ThreadSender, incoming: Link) -> int:
        weight, last = self._delta.weight, len(rnd.members) - 1
        for hop in range(last + 1):
            if hop:
                sender.fill(header := memoryview(bytearray(_HEADER.size)), incoming)
                number, theirs = _HEADER.unpack(header)
                if number != rnd.number:
                    raise StepAborted(f"{incoming.peer} sent a delta of another round")
                weight = self._delta.weight + theirs
            if hop < last:
                sender.queue(memoryview(_HEADER.pack(rnd.number, weight)))
            for piece in self._chunk(rnd, hop):
                values, place = self._delta.weighted(piece), self._total[piece]
                if hop:
                    sender.fill(bytes_of(place), incoming)
                    values += self._codec.decode(place)
                # The total's place serves until the total comes, which is after this has been sent.
                place[...] = self._encode(piece, values)
                sender.queue(bytes_of(place))
        return weight

    def _hand_round(self, rnd: RoundBegan, sender: ThreadSender, incoming: Link) -> None:
        for hop in range(len(rnd.members) - 1):
            for piece in self._chunk(rnd, hop):
                sender.fill(data := bytes_of(self._total[piece]), incoming)
                if hop < len(rnd.members) - 2:
                    sender.queue(data)

    def _encode(self, piece: slice, values: HostArray) -> HostArray:
        encoded = self._codec.encode(values)
        if self.residual is not None:
            np.subtract(values, self._codec.decode(encoded), self.residual[piece])
        return encoded

    def _chunk(self, rnd: RoundBegan, hop: int) -> Iterator[slice]:
        """The pieces of the one that began `hop` members back."""
        size = len(rnd.members)
        chunk = (rnd.rank - hop) % size
        for piece in _pieces(*(len(self._total) * each // size for each in (chunk, chunk + 1))):
            self._limit.check()
            yield piece


def _pieces(start: int, stop: int) -> Iterator[slice]:
    return (slice(at, min(at + _PIECE_ROWS, stop)) for at in range(start, stop, _PIECE_ROWS))
