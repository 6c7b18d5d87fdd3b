"""Finds the checkpoint that a cold job goes on from."""

import logging
from functools import partial
from typing import TYPE_CHECKING

from coordsvc_client.jax._arrays.snapshot import Snapshot
from coordsvc_client.jax._checkpoint.policy import SavePolicy, Unusable
from coordsvc_client.jax._errors import CheckpointError, Damaged, UploadUnfinished
from coordsvc_client.jax._executor import Executor

if TYPE_CHECKING:
    from coordsvc_client.jax._checkpoint.storage import Storage

_log = logging.getLogger("coordsvc_client.jax")


class Resumer:
    """Every worker lists the storage, and only the one that becomes the source reads from it."""

    def __init__(self, storage: "Storage", policy: SavePolicy, executor: Executor) -> None:
        self._storage = storage
        self._policy = policy
        self._executor = executor
        self._doubtful: set[int] = set()
        """Passed over, though they may be good after all, or be mended."""
        self._candidates: list[int] = []

    async def latest_step(self) -> int:
        listed = await self._executor.offload(self._storage.steps)
        self._candidates = sorted(listed - self._policy.failed - self._doubtful)
        return max(self._candidates, default=0)

    async def restore(self, step: int, held: Snapshot) -> Snapshot | Unusable:
        try:
            restored = await self._executor.offload(partial(self._storage.load, step, held))
        except Damaged as error:
            if await self.latest_step() > step:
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
        if not self._storage.lacks_upload(step):
            self._policy.on_saved(step)
        return restored

    def pass_over(self, step: int, verdict: Unusable) -> None:
        if verdict == "unfinished":
            self._policy.failed |= {step}
        else:
            self._doubtful.add(step)
