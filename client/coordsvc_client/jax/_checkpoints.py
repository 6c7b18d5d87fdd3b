"""`Checkpoints`: where and how often `train` saves."""

import logging
import os
from collections.abc import Awaitable, Callable, Iterable
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from coordsvc_client import InvalidRequest
from coordsvc_client.jax._arguments import duration, whole
from coordsvc_client.jax._arrays.snapshot import Snapshot
from coordsvc_client.jax._errors import CheckpointError, Damaged
from coordsvc_client.jax._executor import Executor, spawn

if TYPE_CHECKING:
    from coordsvc_client.jax._checkpoint.storage import Storage

_log = logging.getLogger("coordsvc_client.jax")
_State = TypeVar("_State")


class Checkpoints:
    """Has `train` save in `directory` after `every` steps, at a preemption and at the end.

    The newest `keep` stay, or all if it is None. A save counts as failed after `timeout` seconds.
    To keep them elsewhere too, give these functions, blocking or async:

    upload_fn(local_dir, step)    copies what is in `local_dir`, beside what that step already has
    download_fn(local_dir, step)  copies all that was uploaded for the step into `local_dir`
    list_fn()                     returns the steps that have uploads, complete or not
    delete_fn(step)               deletes all that was uploaded for the step
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        every: int = 100,
        keep: int | None = 3,
        upload_fn: Callable[[Path, int], object] | None = None,
        *,
        download_fn: Callable[[Path, int], object] | None = None,
        list_fn: Callable[[], Iterable[int | str] | Awaitable[Iterable[int | str]]] | None = None,
        delete_fn: Callable[[int], object] | None = None,
        timeout: float | None = 1800,
    ) -> None:
        self._directory = _local_path(directory)
        self._every = whole(every, "every", 1)
        self._keep = None if keep is None else whole(keep, "keep", 1)
        self._timeout = duration(timeout, "timeout")
        given = {
            "upload_fn": upload_fn,
            "download_fn": download_fn,
            "list_fn": list_fn,
            "delete_fn": delete_fn,
        }
        self._hooks = {name: hook for name, hook in given.items() if hook is not None}
        for name, hook in self._hooks.items():
            if not callable(hook):
                raise InvalidRequest(f"{name} must be a function, not {hook!r:.60}")
        if (download_fn is None) != (list_fn is None):
            raise InvalidRequest("list_fn and download_fn go together; add the missing one")
        if delete_fn is not None and len(self._hooks) < len(given):
            raise InvalidRequest("delete_fn needs the three other functions; add those, or drop it")
        try:
            import_module(
                "coordsvc_client.jax._checkpoint.storage"
            )  # Now, and not in the middle of a step.
        except ModuleNotFoundError as error:
            raise InvalidRequest(
                f"checkpoints need Orbax ({error}); install coordsvc with its jax extra"
            ) from None

    def restore(self, like: _State, step: int | None = None) -> tuple[_State, int]:
        """Reads a checkpoint, by default the latest good one, and returns its state and its step.

        `like` gives the structure and the devices. It blocks, and needs no coordinator.
        """
        step = None if step is None else whole(step, "step", 0)
        # In a thread, where async functions can run even if the caller has an event loop.
        found = spawn(
            "coordsvc-restore", lambda: self._restore(Snapshot.of(like, 0), step)
        ).result()
        return found.tree(), found.step

    def _restore(self, like: Snapshot, wanted: int | None) -> Snapshot:
        storage = self._storage(Executor())
        tried: set[int] = set()
        # Listed anew each time, since a live run deletes checkpoints as it makes later ones.
        while left := [each for each in storage.steps() - tried if wanted in (None, each)]:
            tried.add(step := max(left))
            try:
                return storage.load(step, like)
            except Damaged as error:
                _log.warning("the checkpoint of step %d cannot be used: %s", step, error)
        which = "" if wanted is None else f" of step {wanted}"
        raise CheckpointError(
            f"{str(self._directory)!r} has no usable checkpoint{which}; "
            f"the steps that it lists are {sorted(storage.steps())[::-1][:20]}"
        )

    def _storage(self, executor: Executor, seed: int | None = None) -> "Storage":
        from coordsvc_client.jax._checkpoint.storage import Storage

        return Storage(self._directory, self._keep, dict(self._hooks), executor.call_hook, seed)

    def __repr__(self) -> str:
        return f"Checkpoints({str(self._directory)!r}, every={self._every}, keep={self._keep})"


def _local_path(directory: str | os.PathLike[str]) -> Path:
    if not isinstance(directory, str | os.PathLike) or not os.fspath(directory):
        raise InvalidRequest(f"directory must be a path, not {directory!r:.60}")
    # pathlib has already made gs:/bucket of gs://bucket.
    first = os.fspath(directory).partition("/")[0]
    if first.endswith(":") and first[:-1].isalnum():
        raise InvalidRequest(
            f"directory {os.fspath(directory)!r} must be a local or mounted path; "
            "ship checkpoints to a bucket with upload_fn"
        )
    return Path(directory).expanduser().absolute()
