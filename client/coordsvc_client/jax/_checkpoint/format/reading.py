"""Reads a copy, or some of its leaves. Whatever is wrong with it is raised as `Damaged`."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial

import jax.numpy as jnp
import numpy as np

from coordsvc_client import InvalidRequest
from coordsvc_client.jax._arrays.leaves import HostArray, Leaf, empty
from coordsvc_client.jax._arrays.shards import box_in_rows, row_count
from coordsvc_client.jax._arrays.snapshot import Snapshot
from coordsvc_client.jax._arrays.spanning import Box, spans
from coordsvc_client.jax._checkpoint.finite import is_finite
from coordsvc_client.jax._checkpoint.folders import Folder, LocalFolder, for_each, overlapped
from coordsvc_client.jax._checkpoint.format import first_release, zarr
from coordsvc_client.jax._checkpoint.format.boxes import read_box
from coordsvc_client.jax._checkpoint.format.manifest import ARRAYS, MANIFEST, Manifest, checksum
from coordsvc_client.jax._checkpoint.format.writing import ORBAX_DTYPES, stored_form, stored_rows
from coordsvc_client.jax._errors import Damaged, Incomplete, describe

RowReader = Callable[[int, range], HostArray]
"""Gives some rows of the leaf with an index."""


@dataclass(frozen=True)
class Copy:
    folder: Folder
    manifest: Manifest

    @classmethod
    def open(cls, folder: Folder, step: int) -> "Copy":
        """Checks the manifest, and that each file is there with its size."""
        with _read_errors():
            manifest = read_manifest(folder, step)
            manifest.check_sizes(array_sizes(folder))
            if manifest.chunks is None and manifest.arrays:
                first_release.find_database(folder, manifest)
        return cls(folder, manifest)

    def verify(self) -> None:
        """Checks every byte."""
        with _read_errors():
            for_each(self._verify_file, self.manifest.files)

    def restore(self, like: Snapshot, *, in_part: bool = False) -> Snapshot:
        step, leaves = self.manifest.step, self.manifest.leaves
        origin = f"the checkpoint of step {step}"
        indices = _part(leaves, like.names(), origin) if in_part else range(len(leaves))
        chosen = [leaves[index] for index in indices]
        if self.manifest.chunks is not None and any(map(spans, like.values)):
            return like.replaced(
                step,
                chosen,
                origin,
                lambda at, rows: self.read_rows(indices[at], rows),
                lambda at, box: self._read_box(indices[at], box),
            )
        with self.reader(indices) as read:
            return like.replaced(step, chosen, origin, lambda at, rows: read(indices[at], rows))

    def not_finite(self) -> set[str]:
        if self.manifest.not_finite is not None:
            return set(self.manifest.not_finite)
        leaves = self.manifest.leaves
        with self.reader(range(len(leaves))) as read:

            def data(index: int) -> Iterator[HostArray]:
                if leaves[index].has_data:
                    yield read(index, range(row_count(leaves[index].shape)))

            return {leaf.name for at, leaf in enumerate(leaves) if not is_finite(leaf, data(at))}

    @contextmanager
    def reader(self, indices: Sequence[int]) -> Iterator[RowReader]:
        """It must be asked for all rows of these leaves, in order. It reads nothing before that."""
        with ExitStack() as stack:
            readers: list[RowReader] = []

            def read(index: int, rows: range) -> HostArray:
                with _read_errors():
                    if not readers:
                        readers.append(self._start_reading(indices, stack))
                    return self._rows(readers[0], index, rows)

            yield read

    def read_rows(self, index: int, rows: range) -> HostArray:
        """In any order, and from any thread. Not for a copy of the first release."""

        def read_stored(index: int, rows: range) -> HostArray:
            return _gather(self.manifest, index, rows, lambda name, _: self.read_file(name))

        with _read_errors():
            return self._rows(read_stored, index, rows)

    def _read_box(self, index: int, box: Box) -> HostArray:
        manifest, leaf = self.manifest, self.manifest.leaves[index]
        if leaf.dtype not in ORBAX_DTYPES:
            return box_in_rows(leaf, partial(self.read_rows, index), box)
        assert manifest.chunks is not None
        name = f"{ARRAYS}/{manifest.arrays[index]}"
        with _read_errors():
            return read_box(name, leaf, manifest.chunks[index], box, self.read_file)

    def _start_reading(self, indices: Sequence[int], stack: ExitStack) -> RowReader:
        if self.manifest.chunks is None:
            self.verify()
            return stack.enter_context(first_release.reader(self.folder, self.manifest))
        return stack.enter_context(closing(_Chunks(self, indices))).read

    def _rows(self, read_stored: RowReader, index: int, rows: range) -> HostArray:
        leaf = self.manifest.leaves[index]
        scale = stored_rows(leaf)
        stored = read_stored(index, range(rows.start * scale, rows.stop * scale))
        shape = (len(rows), *leaf.shape[1:]) if leaf.shape else ()
        return stored.view(jnp.dtype(leaf.dtype)).reshape(shape)

    def read_file(self, name: str) -> bytes:
        if checksum(data := self.folder.read(name)) != self.manifest.files.get(name):
            raise Damaged(f"its file {name} has been changed")
        return data

    def _verify_file(self, name: str) -> None:
        if not isinstance(self.folder, LocalFolder):
            self.read_file(name)
            return
        size = crc = 0
        with (self.folder.path / name).open("rb") as file:  # The first release's files are large.
            while block := file.read(1 << 20):
                size, crc = size + len(block), zlib.crc32(block, crc)
        if f"{size}:{crc:08x}" != self.manifest.files[name]:
            raise Damaged(f"its file {name} has been changed")


class _Chunks:
    """Reads a few chunks ahead, and holds no other but one that the next rows need too."""

    def __init__(self, copy: Copy, indices: Sequence[int]) -> None:
        assert copy.manifest.chunks is not None
        self._copy = copy
        self._held: dict[str, bytes] = {}
        wanted = [index for index in indices if index in copy.manifest.chunks]
        files = [name for index in wanted for name, _ in _chunks_of(copy.manifest, index)]
        # What only Orbax reads is checked too, so that a checkpoint is good for both or neither.
        arrays = {copy.manifest.arrays[index] for index in wanted}
        for_each(copy.read_file, (each for each in copy.manifest.files if _describes(each, arrays)))
        self._coming = overlapped(lambda name: (name, copy.read_file(name)), files)

    def read(self, index: int, rows: range) -> HostArray:
        return _gather(self._copy.manifest, index, rows, self._take)

    def close(self) -> None:
        self._coming.close()

    def _take(self, name: str, needed_again: bool) -> bytes:
        while name not in self._held:
            self._held.update([next(self._coming)])
        return self._held[name] if needed_again else self._held.pop(name)


def _gather(
    manifest: Manifest, index: int, rows: range, read_chunk: Callable[[str, bool], bytes]
) -> HostArray:
    """`read_chunk` is told whether later rows lie in that chunk too."""
    assert manifest.chunks is not None
    shape, dtype = stored_form(manifest.leaves[index])
    result = empty((len(rows), *shape[1:]), dtype)
    for name, place in _chunks_of(manifest, index, rows):
        span, *rest = place or (slice(0, 1),)
        first, last = max(span.start, rows.start), min(span.stop, rows.stop)
        data = read_chunk(name, span.stop > rows.stop)
        chunk = np.frombuffer(data, dtype).reshape(manifest.chunks[index] or (1,))
        unpadded = (slice(each.stop - each.start) for each in rest)
        part = chunk[first - span.start : last - span.start, *unpadded]
        result[first - rows.start : last - rows.start, *rest] = part
    return result


def _chunks_of(
    manifest: Manifest, index: int, rows: range | None = None
) -> Iterator[tuple[str, tuple[slice, ...]]]:
    assert manifest.chunks is not None
    name, shape = f"{ARRAYS}/{manifest.arrays[index]}", stored_form(manifest.leaves[index])[0]
    return zarr.chunks_of(name, shape, manifest.chunks[index], rows)


def array_sizes(copy: Folder) -> dict[str, int]:
    return {f"{ARRAYS}/{name}": size for name, size in (copy / ARRAYS).sizes().items()}


def read_manifest(folder: Folder, step: int) -> Manifest:
    with _read_errors():
        try:
            return Manifest.decode(folder.read(MANIFEST), step)
        except FileNotFoundError:
            raise Incomplete(f"it lacks the file {MANIFEST}") from None


def _describes(file: str, arrays: set[str]) -> bool:
    _, name, *inner = file.split("/")
    return not inner or (name in arrays and inner == ["zarr.json"])


def _part(leaves: Sequence[Leaf], names: Sequence[str], origin: str) -> list[int]:
    """The index of the leaf with each name. Keys with dots in them can give two leaves one name."""
    places: defaultdict[str, list[int]] = defaultdict(list)
    for index, leaf in enumerate(leaves):
        places[leaf.name].append(index)
    for name in names:
        if name not in places:
            deeper = [each for each in places if each.endswith(f".{name}")]
            raise InvalidRequest(
                f"like has the leaf {name!r}, and {origin} has not; it has leaves such as "
                f"{(deeper or list(places))[:3]}. For a part of the state, keep the containers "
                "above that part, as in {'params': params}"
            )
    indices = [places[name].pop(0) if places[name] else -1 for name in names]
    for name, index in zip(names, indices, strict=True):
        if index < 0 or places[name]:
            raise InvalidRequest(
                f"{origin} and like differ in how many leaves are named {name!r}; "
                "ask for all that the state has of that name, or for none"
            )
    return indices


@contextmanager
def _read_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Damaged(f"it cannot be read: {describe(error)}") from error
