"""Finds the checkpoint that a cold job goes on from."""

import logging
from typing import TYPE_CHECKING, Literal

from coordsvc_client.jax._arrays.snapshot import Snapshot
from coordsvc_client.jax._errors import CheckpointError, Damaged, UploadUnfinished

if TYPE_CHECKING:
    from coordsvc_client.jax._checkpoint.storage import Storage

_log = logging.getLogger("coordsvc_client.jax")

Unusable = Literal["unfinished", "doubtful"]


class Resumer:
    """Every worker lists the storage, and only the one that becomes the source reads from it."""

    def __init__(self, storage: "Storage", unfinished: set[int]) -> None:
        self._storage = storage
        self._unfinished = unfinished
        self._doubtful: set[int] = set()
        """Passed over, though they may be good after all, or be mended."""
        self._candidates: list[int] = []

    def latest_step(self) -> int:
        self._candidates = sorted(self._storage.steps() - self._unfinished - self._doubtful)
        return max(self._candidates, default=0)

    def restore(self, step: int, held: Snapshot) -> Snapshot | Unusable:
        try:
            restored = self._storage.load(step, held)
        except Damaged as error:
            if self.latest_step() > step:
                return "unfinished"  # A late writer has saved a later one, and cleared this away.
            problem = f"the checkpoint of step {step} cannot be used: {error}"
            verdict: Unusable = "unfinished" if isinstance(error, UploadUnfinished) else "doubtful"
            self.pass_over(step, verdict)
            if self._doubtful and not held.step and step <= min(self._candidates, default=step):
                raise CheckpointError(
                    f"{problem}. There is no earlier one; mend the storage, or delete the "
                    f"checkpoints of steps {sorted(self._doubtful)} to train from the beginning"
                ) from error.__cause__
            _log.warning("%s; falling back on an earlier state", problem)
            return verdict
        _log.info("resumed from the checkpoint of step %d", step)
        return restored

    def pass_over(self, step: int, verdict: Unusable) -> None:
        (self._unfinished if verdict == "unfinished" else self._doubtful).add(step)
