"""The target for the stream that a member of the ring reads."""

import struct
from unittest import mock

import jax.numpy as jnp
import numpy as np

from coordsvc_client.jax import StepAborted
from coordsvc_client.jax._arrays.shards import Flat
from coordsvc_client.jax._mesh import ring as _ring
from coordsvc_client.jax._mesh.ring import Disagreement, Ring
from tests.integration.fuzz import sockets
from tests.integration.fuzz.choices import Choices

_DTYPES = [np.float32, np.int64, jnp.bfloat16, np.float16, np.uint8, np.complex64, jnp.int4]
_HEADER = struct.Struct("!Q16s")
_DIGEST = b"the sum's digest"


def ring(data):
    """Two steps. They succeed if the stream has the right labels and length, and only then."""
    choices = Choices(data)
    size = choices.pick([2, 3, 5])
    member = Ring()
    member.form(choices.below(size), size, None, None)
    arrays = [np.ones(choices.below(12), choices.pick(_DTYPES)) for _ in range(choices.below(4))]
    floats = all(jnp.issubdtype(each.dtype, jnp.inexact) for each in arrays)
    divisor = size if floats and choices.one_in(2) else 1
    threaded, deaf, then = choices.one_in(2), choices.one_in(8), sockets.ending(choices)
    partial_bytes, totals_due = _layout(member, arrays)
    length = partial_bytes + sum(arrays[index][part].nbytes for index, part in totals_due)
    spoil = choices.one_in(2)
    body = choices.take(length).ljust(length, b"\xff")
    labels = [_HEADER.pack(1, _DIGEST), _HEADER.pack(1, bytes(16)) + _HEADER.pack(2, _DIGEST)]
    whole = labels[0] + body + labels[1] + body
    stream = choices.damage(whole) if spoil else whole
    second = len(labels[0]) + length
    sound = stream.startswith(labels[0]) and stream[second:].startswith(labels[1])
    sound &= len(stream) >= len(whole)
    with (
        sockets.tidy(len(data)) as stack,
        mock.patch.object(_ring, "_THREAD_FROM_BYTES", 0 if threaded else 1 << 30),
    ):
        stack.callback(member.close)
        member.incoming, last = sockets.connected(stack)
        member.outgoing, following = sockets.connected(stack)
        sockets.say(last, stream, then)
        if deaf:
            following.close()
        patience = sockets.patience(expect_silence=then == "silence" and not sound)
        try:
            for number in (1, 2):
                totals = member.reduce(
                    [*map(Flat.of, arrays)], divisor, (number, _DIGEST), patience
                )
                member.end_step(number, patience)
        except (StepAborted, Disagreement) as error:
            if sound and not deaf and then != "reset":
                raise
            return [type(error).__name__]
    assert sound, "a stream with a wrong label, or too short, gave totals"
    assert [(e.dtype, e.shape) for e in totals] == [(e.dtype, e.shape) for e in arrays]
    copied = b"".join(totals[index][part].tobytes() for index, part in totals_due)
    assert copied == stream[len(whole) - len(copied) : len(whole)], "the totals are not those sent"
    return ["summed"]


def _layout(member, arrays):
    """The bytes of partial sums in the stream, and the parts of the totals that follow them."""

    def parts(hops):
        for chunk in ((member.rank - hop) % member.size for hop in hops):
            for index, array in enumerate(arrays):
                yield index, slice(*(array.size * e // member.size for e in (chunk, chunk + 1)))

    def width(array):
        return 4 if array.dtype in (jnp.bfloat16, np.float16) else array.itemsize

    partial = [arrays[index][part] for index, part in parts(range(1, member.size))]
    return sum(each.size * width(each) for each in partial), list(parts(range(member.size - 1)))
