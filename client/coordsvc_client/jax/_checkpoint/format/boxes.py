"""The chunks of arrays that span processes. None reaches out of a shard, so each has one writer."""

import math
from collections.abc import Callable, Iterator
from itertools import product
from types import EllipsisType

import numpy as np

from coordsvc_client import InvalidRequest
from coordsvc_client.jax._arrays.leaves import HostArray, Leaf, bytes_of, empty
from coordsvc_client.jax._arrays.spanning import Box
from coordsvc_client.jax._checkpoint.folders import for_each
from coordsvc_client.jax._checkpoint.format import zarr
from coordsvc_client.jax._checkpoint.format.writing import ORBAX_DTYPES, stored_form, stored_rows

_Index = tuple[slice | EllipsisType, ...]
"""With the ellipsis, an array of no axes gives an array too."""


def chunk_within(leaf: Leaf, shard: zarr.Shape) -> zarr.Shape:
    """It divides the shard, in which it is contiguous, and is as near the usual size as can be."""
    itemsize = stored_form(leaf)[1].itemsize
    if leaf.dtype not in ORBAX_DTYPES:
        if shard[1:] != leaf.shape[1:]:
            raise InvalidRequest(
                f"the leaf {leaf.name!r} is {leaf}, which a checkpoint holds as plain bytes; "
                "shard it along its first axis alone"
            )
        shard = (math.prod(shard[:1]) * stored_rows(leaf),)
    choices = [
        (*[1] * axis, size, *shard[axis + 1 :])
        for axis, length in enumerate(shard)
        for low in range(1, math.isqrt(length) + 1)
        for size in ((low, length // low) if length % low == 0 else ())
    ]
    return min(
        choices,
        key=lambda each: abs(math.log(math.prod(each) * itemsize / zarr.CHUNK_BYTES)),
        default=(),
    )


def box_files(
    name: str, leaf: Leaf, chunk: zarr.Shape, box: Box, shard: HostArray
) -> Iterator[zarr.File]:
    if leaf.dtype not in ORBAX_DTYPES:
        shard = shard.reshape(-1).view(np.uint8)
        start = box[0][0] * stored_rows(leaf) if box else 0
        box = ((start, start + shard.size),)
    for file, _, within_box in _overlaps(name, chunk, box):
        yield file, bytes_of(shard[within_box])


def read_box(
    name: str, leaf: Leaf, chunk: zarr.Shape, box: Box, read_file: Callable[[str], bytes]
) -> HostArray:
    """For a dtype that is stored as it is. It reads only the chunks that the box touches."""
    result = empty(tuple(stop - start for start, stop in box), leaf.dtype)

    def fill(overlap: tuple[str, _Index, _Index]) -> None:
        file, within_chunk, within_box = overlap
        data = np.frombuffer(read_file(file), result.dtype).reshape(chunk)
        result[within_box] = data[within_chunk]

    for_each(fill, _overlaps(name, chunk, box))
    return result


def _overlaps(name: str, chunk: zarr.Shape, box: Box) -> Iterator[tuple[str, _Index, _Index]]:
    """Each chunk that the box touches: its file, and what they share, within each of the two."""
    axes = list(zip(chunk, box, strict=True))
    for numbers in product(*(range(a // size, math.ceil(b / size)) for size, (a, b) in axes)):
        within_chunk, within_box = [], []
        for number, (size, (start, stop)) in zip(numbers, axes, strict=True):
            low, high = max(start, at := number * size), min(stop, at + size)
            within_chunk.append(slice(low - at, high - at))
            within_box.append(slice(low - start, high - start))
        yield zarr.chunk_file(name, numbers), (*within_chunk, ...), (*within_box, ...)
