"""`Checkpoints`: where and how often `train` saves, and the ways to read what it has saved."""

import os
from collections.abc import Awaitable, Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from coordsvc_client import InvalidRequest
from coordsvc_client.jax._arguments import duration, whole
from coordsvc_client.jax._arrays.snapshot import Snapshot
from coordsvc_client.jax._checkpoint.folders import Folder
from coordsvc_client.jax._checkpoint.locations import folder_at, protocol_of
from coordsvc_client.jax._checkpoint.manager.export import export
from coordsvc_client.jax._checkpoint.store.storage import Storage
from coordsvc_client.jax._checkpoint.store.uploads import Uploads
from coordsvc_client.jax._executor import Executor, spawn

_State = TypeVar("_State")
_T = TypeVar("_T")


class Checkpoints:
    """Has `train` save in `directory` after `every` steps, at a preemption and at the end.

    `directory` is a path, or a URL that fsspec opens with `storage_options`. The newest `keep`
    stay, or all if it is None. A save counts as failed after `timeout` seconds. A run that has no
    checkpoint yet starts from the latest step in `initial`, an Orbax CheckpointManager's directory.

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
        storage_options: Mapping[str, Any] | None = None,
        initial: str | os.PathLike[str] | None = None,
    ) -> None:
        if not isinstance(storage_options, Mapping | None):
            kind = type(storage_options).__name__  # Its value may be a secret.
            raise InvalidRequest(f"storage_options must be a dict, not a {kind}")
        self._storage_options = dict(storage_options or {})
        self._directory = folder_at(directory, "directory", self._storage_options)
        self._protocol = protocol_of(directory)
        self._initial = None if initial is None else self._folder_at(initial, "initial")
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

    def restore(self, like: _State, step: int | None = None) -> tuple[_State, int]:
        """Reads a checkpoint, by default the latest good one, and returns its state and its step.

        `like` gives the structure and the devices. Its leaves may be abstract, and it may be any
        part of the state, of which no more is then read. It blocks, and needs no coordinator.
        """
        step, target = _step_or_none(step), Snapshot.of(like, 0)
        found = self._ask(lambda x: x.read_latest(step, lambda c: c.restore(target, in_part=True)))
        return found.tree(), found.step

    def all_steps(self) -> list[int]:
        """The steps of the complete checkpoints, in order. To tell, it may download uploads."""
        return self._ask(Storage.complete_steps)

    def export(self, directory: str | os.PathLike[str], step: int | None = None) -> int:
        """Writes a checkpoint, by default the latest good one, as an Orbax CheckpointManager would.

        Returns its step. `directory` is the manager's, and may be a URL.
        """
        step, target = _step_or_none(step), self._folder_at(directory, "directory")
        return self._ask(lambda x: x.read_latest(step, lambda copy: export(copy, target)))

    def _ask(self, question: Callable[[Storage], _T]) -> _T:
        # In a thread, where async functions can run even if the caller has an event loop.
        return spawn("coordsvc-restore", lambda: question(self._storage(Executor()))).result()

    def _storage(
        self,
        executor: Executor,
        seed: int | None = None,
        stride: int = 1,
        kind: Callable[..., Storage] = Storage,
    ) -> Storage:
        """Saves that are due are made only at multiples of `stride`."""
        return kind(
            self._directory,
            Uploads(self._hooks, executor.call_hook, self._timeout),
            every=self._every + -self._every % stride,
            keep=self._keep,
            initial=self._initial,
            seed=seed,
        )

    def _folder_at(self, location: str | os.PathLike[str], what: str) -> Folder:
        """One kind of storage must not be sent another's credentials."""
        is_path = isinstance(location, str | os.PathLike)
        applies = is_path and self._protocol in (None, protocol_of(location))
        return folder_at(location, what, self._storage_options if applies else {})

    def __repr__(self) -> str:
        return f"Checkpoints({str(self._directory)!r}, every={self._every}, keep={self._keep})"


def checked_checkpoints(given: object) -> Checkpoints | None:
    if not isinstance(given, Checkpoints | None):
        raise InvalidRequest(f"checkpoints must be Checkpoints(directory), not {given!r:.60}")
    return given


def _step_or_none(step: int | None) -> int | None:
    return None if step is None else whole(step, "step", 0)
