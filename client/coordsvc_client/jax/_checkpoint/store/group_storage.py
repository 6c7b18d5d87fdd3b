"""A group's checkpoints. Each process writes its own shards, and the first makes the copy count."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

from coordsvc_client.jax._arrays.digests import leaf_digests
from coordsvc_client.jax._arrays.heap import trim_heap
from coordsvc_client.jax._arrays.shards import to_host
from coordsvc_client.jax._arrays.sharing import OwnShards
from coordsvc_client.jax._arrays.snapshot import Snapshot
from coordsvc_client.jax._arrays.spanning import spans
from coordsvc_client.jax._checkpoint.finite import is_finite
from coordsvc_client.jax._checkpoint.format import zarr
from coordsvc_client.jax._checkpoint.format.boxes import box_files, chunk_within
from coordsvc_client.jax._checkpoint.format.manifest import ARRAYS, Manifest
from coordsvc_client.jax._checkpoint.format.tree import nodes_of
from coordsvc_client.jax._checkpoint.format.writing import draft_manifest, leaf_files
from coordsvc_client.jax._checkpoint.store.directory import copy_name
from coordsvc_client.jax._checkpoint.store.storage import Storage
from coordsvc_client.jax._errors import CheckpointError, describe
from coordsvc_client.jax._group.mates import Mates

_T = TypeVar("_T")

# The processes decide to save at the same moment, unless one of them is on its way out.
_TIME_TO_BEGIN = 30.0


class GroupStorage(Storage):
    def __init__(self, *arguments: Any, mates: Mates, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._mates = mates

    def begin_at(self, state: Snapshot) -> None:
        for leaf, value in zip(state.leaves(), state.values, strict=True):
            if spans(value) and leaf.has_data:
                chunk_within(leaf, OwnShards.shape_of(value))  # Refuses now what it would later.
        super().begin_at(state)

    def check_shared(self, job_is_new: bool) -> None:
        """Later, a writer could clear the witness away, and the job has shown that it can save."""
        witness = self.joint.leave_witness() if job_is_new and not self._mates.rank else None
        if name := (self._mates.gather("witness", witness) or [None])[0]:
            self.joint.check_witness(name)
        self._mates.gather("witness", None)

    def save(self, step: int, take_state: Callable[[], Snapshot], *, upload: bool = True) -> None:
        if not (names := self._mates.gather(f"saving {step}", copy_name(), _TIME_TO_BEGIN)):
            raise CheckpointError("not every process of its group began to save it")
        name, drafts = names[0], []
        not_finite: set[str] = set()

        def write_part() -> tuple[dict[str, str], list[str], list[tuple[str, int]]]:
            drafts.append(self._draft(state := take_state()))
            digests = _digests_of_the_rest(state)
            files = self._files(drafts[0], state, not_finite)
            del state  # So that it goes with its last file, and not after the upload.
            return self.joint.write_part(step, name, files), sorted(not_finite), digests

        def commit() -> None:
            if not self._mates.rank:
                self.joint.commit(name, replace(drafts[0], files=files, not_finite=leaves))

        parts = self._together(f"parts of {name}", write_part)
        trim_heap()
        for first, *others in zip(*(digests for *_, digests in parts), strict=True):
            if any(each != first for each in others):
                raise CheckpointError(
                    f"the leaf {first[0]!r} differs between the group's processes, and a "
                    "checkpoint has room for one value; make it an array that is sharded over them"
                )
        files = {file: checksum for each, *_ in parts for file, checksum in each.items()}
        leaves = sorted({leaf for _, each, _ in parts for leaf in each})
        self._together(f"end of {name}", commit)

    def keep_without_upload(self, step: int, take_state: Callable[[], Snapshot]) -> str | None:
        """Its parts would lie on several machines."""
        return None

    def _together(self, topic: str, work: Callable[[], _T]) -> list[_T]:
        """Each process's result. If any has failed, all do."""
        try:
            outcome: tuple[_T | None, str | None] = (work(), None)
        except Exception as error:
            outcome = (None, f"in process {self._mates.rank} of its group, {describe(error)}")
        outcomes = self._mates.gather(topic, outcome) or []
        if problem := next((problem for _, problem in outcomes if problem), None):
            raise CheckpointError(problem)
        return [result for result, _ in outcomes]

    def _draft(self, state: Snapshot) -> Manifest:
        leaves, values = state.leaves(), state.values
        tree = nodes_of(state.structure.unflatten(values))
        draft = draft_manifest(state.step, self._seed, leaves, tree)
        assert draft.chunks is not None
        for index in draft.arrays:
            if isinstance(value := values[index], OwnShards):
                draft.chunks[index] = chunk_within(leaves[index], value.shape)
        return draft

    def _files(self, draft: Manifest, state: Snapshot, not_finite: set[str]) -> Iterator[zarr.File]:
        """The first process also writes whatever spans no others."""
        assert draft.chunks is not None
        for index, (leaf, value) in enumerate(zip(draft.leaves, state.values, strict=True)):
            arrays = []
            if leaf.has_data and isinstance(value, OwnShards):
                name, chunk = f"{ARRAYS}/{draft.arrays[index]}", draft.chunks[index]
                for box, shard in value.shards.items():
                    arrays.append(shard)
                    yield from box_files(name, leaf, chunk, box, shard)
            elif leaf.has_data and not self._mates.rank:
                arrays.append(to_host(value))
                yield from leaf_files(draft, index, arrays[0])
            if not is_finite(leaf, arrays):
                not_finite.add(leaf.name)


def _digests_of_the_rest(state: Snapshot) -> list[tuple[str, int]]:
    """Of the leaves that span no processes, with their names."""
    pairs = zip(state.names(), state.values, strict=True)
    rest = [(name, value) for name, value in pairs if not isinstance(value, OwnShards)]
    digests = leaf_digests(Snapshot.of([value for _, value in rest], state.step))
    return [(name, digest) for (name, _), digest in zip(rest, digests, strict=True)]
