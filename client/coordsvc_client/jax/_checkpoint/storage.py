"""Where checkpoints are: a directory, and whatever the user's functions reach.

    step-100/copy-<random>/            complete, since it got here by a rename
    drafts/100-<random>/copy-<random>/ being written, uploaded or downloaded

Two rules make any writer harmless, even one that was frozen and wakes up hours later. Nothing is
ever replaced: two writers of one step make two copies, here and wherever they upload. And a
checkpoint is deleted only by a worker that knows a later one to be complete.
"""

import logging
import operator
import re
import secrets
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from coordsvc_client.jax._arrays.snapshot import Snapshot
from coordsvc_client.jax._checkpoint.format import check_copy, flush, read_copy, write_copy
from coordsvc_client.jax._errors import (
    CheckpointError,
    Damaged,
    Incomplete,
    UploadUnfinished,
    describe,
)

_log = logging.getLogger("coordsvc_client.jax")

_STEP = re.compile(r"step-(0|[1-9][0-9]*)")
_COPY = re.compile(r"copy-[0-9a-f]{16}")
_DRAFT = re.compile(r"([0-9]+)-[0-9a-f]{16}")
_NOT_UPLOADED = "not-uploaded"

Hook = Callable[..., Any]


@dataclass(frozen=True)
class Storage:
    """Every method blocks."""

    directory: Path
    keep: int | None
    hooks: dict[str, Hook]
    call_hook: Hook
    seed: int | None = None

    def prepare(self) -> None:
        """Finds out now, and not at the first save, whether the directory can be written."""
        try:
            with self._draft(0):
                pass
        except FileNotFoundError:
            pass  # A writer has cleared the draft away, so the directory works.
        except OSError as error:
            raise CheckpointError(
                f"cannot write checkpoints in {str(self.directory)!r}: {error.strerror}; "
                "name a directory that this worker may write"
            ) from None

    def steps(self) -> set[int]:
        """Those that were uploaded may turn out to be incomplete."""
        return self._local_steps() | self._remote_steps()

    def load(self, step: int, like: Snapshot) -> Snapshot:
        """Raises `Damaged` if an earlier checkpoint should be tried."""
        problem: Damaged = Damaged("it is gone")
        for copy in _copies(self._folder(step)):
            try:
                return self._read(copy, step, like)
            except Damaged as error:
                problem = error
        if step not in self._remote_steps():
            raise problem
        with self._draft(step) as draft:
            self._call("download_fn", draft, step, fails_with=Damaged)
            problems: list[Damaged] = []
            for copy in sorted(path for path in draft.rglob("*") if _COPY.fullmatch(path.name)):
                try:
                    return self._read(copy, step, like)
                except Damaged as error:
                    problems.append(error)
        if not problems:
            raise Damaged("its upload holds no copy, or download_fn put none into local_dir")
        graver = (each for each in problems if not isinstance(each, Incomplete))
        raise next(graver, UploadUnfinished(f"its upload is incomplete: {problems[0]}"))

    def save(self, step: int, take_state: Callable[[], Snapshot], *, upload: bool = True) -> None:
        """The state is taken, and not passed, so that nothing holds it during the upload."""
        with self._draft(step) as draft:
            copy = draft / f"copy-{secrets.token_hex(8)}"
            write_copy(copy, take_state(), self.seed)
            if upload and "upload_fn" in self.hooks:
                self._call("upload_fn", draft, step)
                try:
                    check_copy(copy, step)
                except Damaged as error:
                    raise CheckpointError(
                        f"after upload_fn, {error}; it must leave local_dir as it is"
                    ) from None
            self._folder(step).mkdir(exist_ok=True)
            if not upload:
                (self._folder(step) / _NOT_UPLOADED).touch()
            copy.rename(self._folder(step) / copy.name)
        if upload:
            (self._folder(step) / _NOT_UPLOADED).unlink(missing_ok=True)
        flush(self._folder(step))
        flush(self.directory)

    def keep_without_upload(self, state: Snapshot) -> Path | None:
        """For a state that would otherwise be lost. Returns its folder, if it could be written."""
        if "upload_fn" not in self.hooks:
            return None
        try:
            if not _copies(self._folder(state.step)):
                self.save(state.step, lambda: state, upload=False)
        except Exception:  # Then it was not the upload that failed, and that has been reported.
            return None
        return self._folder(state.step)

    def lacks_upload(self, step: int) -> bool:
        return (self._folder(step) / _NOT_UPLOADED).exists()

    def prune(self, saved: int, failed: Collection[int], under_way: Collection[int]) -> None:
        """Clears away what the checkpoint of step `saved`, which is complete, has made needless."""

        def outdone(step: int) -> bool:
            return step < saved and step not in under_way

        def needless(steps: set[int], broken: Collection[int] = ()) -> list[int]:
            earlier = sorted(filter(outdone, steps))
            good = [step for step in earlier if step not in broken]
            kept = good if self.keep is None else good[::-1][: self.keep - 1]
            return [step for step in earlier if step not in kept]

        try:
            for draft in list((self.directory / "drafts").iterdir()):
                if (found := _DRAFT.fullmatch(draft.name)) and outdone(int(found[1])):
                    self._remove(draft)
            local = self._local_steps()
            complete = {step for step in local if not self.lacks_upload(step)}
            for step in needless(local):
                for copy in _copies(self._folder(step)):
                    self._remove(copy)
            # Not just those: a worker killed while it saved or pruned leaves a folder with no copy.
            for folder in _entries(self.directory):
                if (found := _STEP.fullmatch(folder.name)) and outdone(int(found[1])):
                    _remove_if_hollow(folder)
            if "delete_fn" in self.hooks:
                for step in needless(self._remote_steps(), set(failed) - complete):
                    self._delete_upload(step)
        except (OSError, CheckpointError) as error:
            _log.warning("old checkpoints stay until the next save: %s", describe(error))

    def _delete_upload(self, step: int) -> None:
        try:
            self._call("delete_fn", step)
        except CheckpointError as error:
            if step in self._remote_steps():  # Else another writer was deleting it too.
                _log.warning("the upload of step %d stays until the next save: %s", step, error)

    def _read(self, copy: Path, step: int, like: Snapshot) -> Snapshot:
        contents = check_copy(copy, step)
        if None not in (seeds := (contents.get("seed"), self.seed)) and len(set(seeds)) > 1:
            _log.warning("the checkpoint of step %d had seed %d, and this run has %d", step, *seeds)
        return read_copy(copy, contents, like)

    def _folder(self, step: int) -> Path:
        return self.directory / f"step-{step}"

    def _new_draft(self, step: int) -> Path:
        return self.directory / "drafts" / f"{step}-{secrets.token_hex(8)}"

    @contextmanager
    def _draft(self, step: int) -> Iterator[Path]:
        draft = self._new_draft(step)
        draft.mkdir(parents=True)
        try:
            yield draft
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def _remove(self, folder: Path) -> None:
        """In one stroke, so that nobody finds half of it in its old place."""
        with suppress(FileNotFoundError):
            shutil.rmtree(folder.rename(self._new_draft(0)), ignore_errors=True)

    def _local_steps(self) -> set[int]:
        names = (_STEP.fullmatch(each.name) for each in _entries(self.directory) if _copies(each))
        return {int(found[1]) for found in names if found}

    def _remote_steps(self) -> set[int]:
        if "list_fn" not in self.hooks:
            return set()
        listed = self._call("list_fn")
        try:
            steps = (each for each in listed if not str(each).startswith("."))  # Hidden files.
            return {int(each) if isinstance(each, str) else operator.index(each) for each in steps}
        except (TypeError, ValueError) as error:
            raise CheckpointError(f"list_fn must return step numbers: {error}") from None

    def _call(
        self, name: str, *arguments: Any, fails_with: type[Exception] = CheckpointError
    ) -> Any:
        try:
            return self.call_hook(self.hooks[name], *arguments)
        except Exception as error:
            raise fails_with(f"{name} raised {describe(error)}") from error


def _copies(folder: Path) -> list[Path]:
    if not _STEP.fullmatch(folder.name):
        return []
    return sorted(each for each in _entries(folder) if _COPY.fullmatch(each.name))


def _remove_if_hollow(folder: Path) -> None:
    if not _copies(folder):
        with suppress(OSError):  # Users' own files in it stay.
            (folder / _NOT_UPLOADED).unlink(missing_ok=True)
            folder.rmdir()


def _entries(folder: Path) -> list[Path]:
    """Unlike glob, it does not take a folder that cannot be read for an empty one."""
    try:
        return list(folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []
