"""Finds the checkpoint that a cold job goes on from."""

import logging
from typing import TYPE_CHECKING

from coordsvc_client.jax._errors import CheckpointError, Damaged, UploadUnfinished
from coordsvc_client.jax._state import Snapshot

if TYPE_CHECKING:
    from coordsvc_client.jax._storage import Storage

_log = logging.getLogger("coordsvc_client.jax")


class Resumer:
    """Every worker lists the storage, and only the one that becomes the source reads from it."""

    def __init__(self, storage: "Storage", unusable: set[int]) -> None:
        self._storage = storage
        self._unusable = unusable
        self._candidates: list[int] = []

    def latest_step(self) -> int:
        self._candidates = sorted(self._storage.steps() - self._unusable)
        return max(self._candidates, default=0)

    def restore(self, step: int, held: Snapshot) -> Snapshot | None:
        """None if the job must fall back on something earlier."""
        try:
            restored = self._storage.load(step, held)
        except Damaged as error:
            problem = f"the checkpoint of step {step} cannot be used: {error}"
            # A kill explains an unfinished upload. Anything else may yet be mended.
            if not (held.step or step > self._candidates[0] or isinstance(error, UploadUnfinished)):
                raise CheckpointError(
                    f"{problem}. There is no earlier one; mend the storage, or delete this "
                    "checkpoint to train from the beginning"
                ) from error.__cause__
            _log.warning("%s; falling back on an earlier state", problem)
            self._unusable.add(step)
            return None
        _log.info("resumed from the checkpoint of step %d", step)
        return restored
