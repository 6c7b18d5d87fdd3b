"""A copy that several processes write, each its own files, and one then makes count.

They write it in its place in the directory, which they must share. If it can be uploaded and
downloaded again, each uploads its part instead, and the directory holds only drafts.
"""

import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import replace

from coordsvc_client.jax._checkpoint.folders import Folder
from coordsvc_client.jax._checkpoint.format import zarr
from coordsvc_client.jax._checkpoint.format.manifest import Manifest
from coordsvc_client.jax._checkpoint.format.reading import array_sizes
from coordsvc_client.jax._checkpoint.format.writing import (
    UNFINISHED,
    commit,
    description_files,
    write_files,
    write_part,
)
from coordsvc_client.jax._checkpoint.store.directory import Directory
from coordsvc_client.jax._checkpoint.store.retention import Retention
from coordsvc_client.jax._checkpoint.store.uploads import Uploads
from coordsvc_client.jax._errors import CheckpointError, Damaged

_log = logging.getLogger("coordsvc_client.jax")

# A network file system may show another machine's files only after a while.
_TIME_TO_APPEAR, _WORTH_MENTIONING = 30.0, 2.0
_WITNESS = "witness"


class JointWriting:
    """Every method blocks."""

    def __init__(self, directory: Directory, uploads: Uploads, retention: Retention) -> None:
        self._directory, self._uploads, self._retention = directory, uploads, retention
        self._in_place = not (uploads.sends and uploads.fetches)

    def leave_witness(self) -> str | None:
        """For the other writers to look for, if they must share the directory."""
        if not self._in_place:
            return None
        (draft := self._directory.new_draft(0)).write(_WITNESS, b"")
        return draft.name

    def check_witness(self, name: str) -> None:
        def look() -> None:
            if _WITNESS not in (self._directory.root / "drafts" / name).names():
                raise Damaged("a file that another has written there is missing")

        self._patiently(look)

    def write_part(self, step: int, name: str, files: Iterable[zarr.File]) -> dict[str, str]:
        """Returns the files' checksums."""
        if not self._uploads.sends:
            return self._write_in_place(step, name, files)
        with self._directory.local_draft(step) as draft:
            checksums = write_part(copy := draft / name, files)
            copy.delete(UNFINISHED)  # Nobody could take it out of the upload again.
            self._uploads.upload(draft, step)
            if self._in_place:
                self._write_in_place(step, name, ((each, copy.read(each)) for each in checksums))
        return checksums

    def commit(self, name: str, parts: Manifest) -> None:
        """`parts` lists what all the writers have written."""
        step = parts.step
        if self._uploads.sends:
            with self._directory.local_draft(step) as draft:
                described = write_part(draft / name, description_files(parts))
                commit(draft / name, replace(parts, files=parts.files | described))
                self._uploads.upload(draft, step)
        if self._in_place:
            with self._directory.writing_in_place(step, name) as copy:
                self._patiently(lambda: parts.check_sizes(array_sizes(copy)))
                self._finish(copy, parts)
        self._retention.on_saved(step, parts.not_finite or ())

    def _write_in_place(self, step: int, name: str, files: Iterable[zarr.File]) -> dict[str, str]:
        self._directory.own_folder(step)
        with self._directory.writing_in_place(step, name) as copy:
            return write_part(copy, files)

    def _finish(self, copy: Folder, parts: Manifest) -> None:
        described = write_files(copy, description_files(parts))
        copy.flush(recursively=True)
        commit(copy, replace(parts, files=parts.files | described))

    def _patiently(self, look: Callable[[], None]) -> None:
        began, has_said = time.monotonic(), False
        while True:
            try:
                return look()
            except Damaged as error:
                if (waited := time.monotonic() - began) > _WORTH_MENTIONING and not has_said:
                    has_said, root = True, str(self._directory.root)
                    _log.warning("waiting for another process's files to appear in %r", root)
                if waited > _TIME_TO_APPEAR:
                    raise CheckpointError(
                        "the processes that save together do not all see the same "
                        f"{str(self._directory.root)!r}: {error}; give a directory or a URL that "
                        "they share, or the four functions"
                    ) from None
            time.sleep(0.2)
