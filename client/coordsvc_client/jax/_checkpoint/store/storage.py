"""A run's checkpoints: in its directory, and wherever the user's functions put them.

Two rules make any writer harmless, even one that was frozen and wakes up hours later. Nothing is
ever replaced: two writers of one step make two copies, here and wherever they upload. And a
checkpoint is deleted only by a worker that knows a later one to be complete.
"""

import logging
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cached_property
from typing import TypeVar

import numpy as np

from coordsvc_client.jax._arrays.heap import trim_heap
from coordsvc_client.jax._arrays.snapshot import Snapshot
from coordsvc_client.jax._checkpoint.finite import not_finite
from coordsvc_client.jax._checkpoint.folders import Folder
from coordsvc_client.jax._checkpoint.format.manifest import Manifest
from coordsvc_client.jax._checkpoint.format.reading import Copy
from coordsvc_client.jax._checkpoint.format.writing import write_copy
from coordsvc_client.jax._checkpoint.manager.initial import ManagerStep, manager_steps
from coordsvc_client.jax._checkpoint.store.directory import NOT_UPLOADED, Directory, copy_name
from coordsvc_client.jax._checkpoint.store.finder import Finder
from coordsvc_client.jax._checkpoint.store.joint import JointWriting
from coordsvc_client.jax._checkpoint.store.retention import Retention
from coordsvc_client.jax._checkpoint.store.uploads import Uploads
from coordsvc_client.jax._errors import CheckpointError, Damaged, Unfinished, describe

_log = logging.getLogger("coordsvc_client.jax")
_T = TypeVar("_T")

_TRIALS = 3


class Storage:
    """Every method blocks."""

    def __init__(
        self,
        root: Folder,
        uploads: Uploads,
        *,
        every: int,
        keep: int | None,
        initial: Folder | None,
        seed: int | None,
    ) -> None:
        self._root = root
        self._directory = Directory(root)
        self._uploads = uploads
        self._finder = Finder(self._directory, uploads)
        self._retention = Retention(self._finder, keep)
        self._every = every
        self._initial = initial
        self._seed = seed
        self._first_step = 0
        self.joint = JointWriting(self._directory, uploads, self._retention)

    def begin_at(self, state: Snapshot) -> None:
        """Notes what the run starts from. It does not reach the storage."""
        self._first_step = state.step
        self._retention.never_finite = set(not_finite(state))

    def try_out(self) -> str | None:
        """Says now, and not at the first save, what is wrong with the directory."""
        for _ in range(_TRIALS):  # A writer may clear the draft away.
            try:
                self._save_and_restore()
            except (OSError, CheckpointError, Damaged) as error:
                cause = describe(error)
                continue
            if remark := self._remark_on_manager_steps():
                _log.warning("%s", remark)
            return None
        return (
            f"cannot write checkpoints in {str(self._root)!r} and read them back: {cause}; "
            "name a directory that this worker may write, list and read"
        )

    def check_shared(self, job_is_new: bool) -> None:
        """Raises unless all that write a checkpoint together see one directory."""

    def steps(self) -> set[int]:
        """They may turn out to be incomplete."""
        return self._finder.steps()

    def complete_steps(self) -> list[int]:
        complete = []
        for step in sorted(self.steps()):
            try:
                complete.append(self._finder.read(step, lambda copy: copy.manifest.step))
            except Unfinished:
                pass
            except Damaged as error:
                _log.warning("the checkpoint of step %d cannot be used: %s", step, error)
        return complete

    def read_latest(self, wanted: int | None, use: Callable[[Copy], _T]) -> _T:
        """Gives `use` the wanted step, or else the latest one that is good."""
        tried: set[int] = set()
        problem = ""
        # Listed anew each time, since a live run deletes checkpoints as it makes later ones.
        while left := [each for each in self.steps() - tried if wanted in (None, each)]:
            tried.add(step := max(left))
            try:
                return self._finder.read(step, use)
            except Damaged as error:
                problem = f". That of step {step} cannot be used: {error}"
                _log.warning("the checkpoint of step %d cannot be used: %s", step, error)
        which = "" if wanted is None else f" of step {wanted}"
        remark = self._remark_on_manager_steps()
        raise CheckpointError(
            f"{str(self._root)!r} has no usable checkpoint{which}; the steps that it lists are "
            f"{sorted(self.steps())[::-1][:20]}{problem}{remark and f'. {remark}'}"
        )

    def load(self, step: int, like: Snapshot) -> Snapshot:
        return self.read(step, lambda copy: self._restore(copy, like))

    def read(self, step: int, use: Callable[[Copy], _T]) -> _T:
        """Raises `Damaged` if an earlier checkpoint should be tried."""
        try:
            return self._finder.read(step, use)
        except Unfinished as error:
            if step not in self._uploads.steps():
                raise Damaged("it is gone") from None
            # Those before it would not have been deleted, unless it had been complete.
            if step == min(self.steps(), default=step):
                first = max(self._first_step, self.initial_step() or 0)
                if step > first + self._every:
                    raise Damaged(f"{error}, and it was not the run's first") from None
            raise

    def remark_on_seed(self, copy: Copy) -> None:
        step, seeds = copy.manifest.step, (copy.manifest.seed, self._seed)
        if None not in seeds and len(set(seeds)) > 1:
            _log.warning("the checkpoint of step %d had seed %d, and this run has %d", step, *seeds)

    def has_none_at(self, step: int) -> bool:
        """`steps` lists a folder in which a save has only begun, if there is a later one."""
        return not self._directory.copies(step) and step not in self._uploads.steps()

    def doubt(self, step: int) -> None:
        """What is damaged of this step neither counts towards `keep` nor is deleted."""
        self._retention.doubtful.add(step)

    def initial_step(self) -> int | None:
        return self._initial_state.step if self._initial_state else None

    def load_initial(self, like: Snapshot) -> Snapshot:
        assert self._initial_state is not None
        return self._initial_state.restore(like)

    def save(self, step: int, take_state: Callable[[], Snapshot], *, upload: bool = True) -> None:
        """The state is taken, and not passed, so that nothing holds it during the upload."""
        folder = self._directory.own_folder(step)
        if self._uploads.sends or self._directory.renames:
            manifest = self._save_by_draft(step, take_state, upload)
        else:
            with self._directory.writing_in_place(step, copy_name()) as copy:
                manifest = write_copy(copy, take_state(), self._seed)
        trim_heap()
        if upload and self._uploads.sends:
            folder.delete(NOT_UPLOADED)
        self._retention.on_saved(step, manifest.not_finite or ())

    def keep_without_upload(self, step: int, take_state: Callable[[], Snapshot]) -> str | None:
        """For a state that would otherwise be lost. Returns its folder, if it could be written."""
        if not self._uploads.sends:
            return None
        try:
            if not self._has_good_copy(step):
                self.save(step, take_state, upload=False)
        except Exception:  # Then it was not the upload that failed, and that has been reported.
            return None
        return str(self._directory.folder(step))

    def lacks_upload(self, step: int) -> bool:
        with suppress(OSError):
            return self._finder.lacks_upload(step)
        return True

    def prune(self, saved: int, failed: Collection[int], under_way: Collection[int]) -> None:
        """Clears away what the checkpoint of step `saved`, which is complete, has made needless."""
        self._retention.prune(saved, failed, under_way)

    def sweep(self, final: int) -> None:
        """Clears away what failed saves have left, once the final checkpoint is complete."""
        self._retention.sweep(final)

    @cached_property
    def _initial_state(self) -> ManagerStep | None:
        return ManagerStep.latest(self._initial) if self._initial else None

    def _save_by_draft(
        self, step: int, take_state: Callable[[], Snapshot], upload: bool
    ) -> Manifest:
        with self._directory.local_draft(step) as draft:
            manifest = write_copy(copy := draft / copy_name(), take_state(), self._seed)
            if not upload:
                self._directory.folder(step).write(NOT_UPLOADED, b"")
            elif self._uploads.sends:
                self._uploads.upload(draft, step)
                try:
                    Copy.open(copy, step).verify()
                except Damaged as error:
                    raise CheckpointError(
                        f"after upload_fn, {error}; it must leave local_dir as it is"
                    ) from None
            self._directory.publish(copy, manifest)
        return manifest

    def _has_good_copy(self, step: int) -> bool:
        for folder in self._directory.copies(step):
            with suppress(Damaged):
                Copy.open(folder, step).verify()
                return True
        return False

    def _restore(self, copy: Copy, like: Snapshot) -> Snapshot:
        self.remark_on_seed(copy)
        return copy.restore(like)

    def _save_and_restore(self) -> None:
        state, draft = Snapshot.of(np.arange(4, dtype=np.int32), 0), self._directory.new_draft(0)
        try:
            write_copy(copy := draft / copy_name(), state, None)
            Copy.open(copy, 0).restore(state)
        finally:
            draft.remove()

    def _remark_on_manager_steps(self) -> str:
        with suppress(OSError):
            if str(self._initial) != str(self._root) and (steps := manager_steps(self._root)):
                return (
                    f"{str(self._root)!r} holds steps of an Orbax CheckpointManager, up to "
                    f"{max(steps)}, and they are not read; to start from them, pass "
                    "Checkpoints(..., initial=that directory)"
                )
        return ""
