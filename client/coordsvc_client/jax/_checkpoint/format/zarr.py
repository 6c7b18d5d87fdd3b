"""Arrays as Orbax lays them out without its database: a Zarr 3 folder each, and `_METADATA`.

Orbax and TensorStore do not write them. They copy whole arrays, rename folders, read some paths as
patterns or URLs, and wait for the other processes of `jax.distributed`. An uncompressed chunk is
just a run of an array's bytes.
"""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np

from coordsvc_client.jax._arrays.leaves import HostArray, bytes_of
from coordsvc_client.jax._checkpoint.format.tree import Node

Shape = tuple[int, ...]
File = tuple[str, bytes | memoryview]

TREE_METADATA = "_METADATA"
STEP_METADATA = "_CHECKPOINT_METADATA"
COMMIT_MARK = "commit_success.txt"
HANDLER = "orbax.checkpoint._src.handlers.standard_checkpoint_handler.StandardCheckpointHandler"

CHUNK_BYTES = 4 << 20


def chunk_shape(shape: Shape, itemsize: int) -> Shape:
    """Each chunk is contiguous in the array, and they are of about one size."""
    for axis, length in enumerate(shape):
        if (inner := math.prod(shape[axis + 1 :]) * itemsize) <= CHUNK_BYTES:
            count = math.ceil(length / (CHUNK_BYTES // max(inner, 1)))
            sizes = (*[1] * axis, math.ceil(length / max(count, 1)), *shape[axis + 1 :])
            return tuple(max(1, each) for each in sizes)
    return ()


def chunks_of(
    name: str, shape: Shape, chunk: Shape, rows: range | None = None
) -> Iterator[tuple[str, tuple[slice, ...]]]:
    """Each chunk's file and its place in the array, in row-major order; or only of these rows."""
    counts = [range(math.ceil(length / size)) for length, size in zip(shape, chunk, strict=True)]
    if counts and rows is not None:
        counts[0] = range(rows.start // chunk[0], math.ceil(rows.stop / chunk[0]))
    for numbers in product(*counts):
        place = tuple(
            slice(number * size, min((number + 1) * size, length))
            for number, size, length in zip(numbers, chunk, shape, strict=True)
        )
        yield chunk_file(name, numbers), place


def chunk_file(name: str, numbers: Sequence[int]) -> str:
    return ".".join([f"{name}/c", *map(str, numbers)])


def array_files(name: str, array: HostArray) -> Iterator[File]:
    chunk = chunk_shape(array.shape, array.itemsize)
    yield from chunk_files(name, array, chunk)
    yield description_file(name, array.shape, array.dtype, chunk)


def chunk_files(name: str, array: HostArray, chunk: Shape, first: int = 0) -> Iterator[File]:
    """The array is row-major, and has the rows from `first` on. Only padding makes a copy."""
    size = math.prod(chunk) * array.itemsize
    shape = (first + len(array), *array.shape[1:]) if array.ndim else ()
    for file, place in chunks_of(name, shape, chunk, range(first, shape[0]) if shape else None):
        rows = [slice(each.start - first, each.stop - first) for each in place[:1]]
        data = bytes_of(array[*rows, *place[1:]] if place else array)
        yield file, data if len(data) == size else b"".join([data, bytes(size - len(data))])


def description_file(name: str, shape: Shape, dtype: np.dtype[Any], chunk: Shape) -> File:
    fill_value = {"b": False, "c": [0, 0]}.get(dtype.kind, 0)
    return json_file(
        f"{name}/zarr.json",
        zarr_format=3,
        node_type="array",
        shape=shape,
        data_type=dtype.name,
        fill_value=fill_value,
        chunk_grid={"name": "regular", "configuration": {"chunk_shape": chunk}},
        chunk_key_encoding={"name": "default", "configuration": {"separator": "."}},
        codecs=[{"name": "bytes", "configuration": {"endian": "little"}}],
    )


def tree_file(nodes: Sequence[Node], leaf_types: Iterable[str]) -> File:
    types = iter(leaf_types)
    entries = {
        str(tuple(map(str, node.path))): {
            "key_metadata": [
                {"key": str(key), "key_type": 1 if isinstance(key, int) else 2} for key in node.path
            ],
            "value_metadata": {
                "value_type": node.empty or next(types),
                "skip_deserialize": bool(node.empty),
            },
        }
        for node in nodes
    }
    return json_file(
        TREE_METADATA,
        tree_metadata=entries,
        use_ocdbt=False,
        use_zarr3=True,
        store_array_data_equal_to_fill_value=True,
    )


def json_file(name: str, /, **contents: Any) -> File:
    return name, json.dumps(contents).encode()
