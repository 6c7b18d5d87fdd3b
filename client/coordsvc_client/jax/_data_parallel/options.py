"""The options of `train`, and the check that all workers have the same."""

import json
from dataclasses import dataclass
from typing import Any

from coordsvc_client import InvalidRequest
from coordsvc_client.jax._checkpoints import Checkpoints
from coordsvc_client.jax._executor import resolved
from coordsvc_client.jax._mesh.port import PROTOCOL

_KEY = "coordsvc.jax/options"


@dataclass(frozen=True)
class Options:
    steps: int
    seed: int
    checkpoints: Checkpoints | None
    step_timeout: float
    first_step_timeout: float
    max_retries: int
    data_host: str

    async def impose(self, client: Any) -> None:
        """The source of a cold job does this, so a job can be restarted with other options."""
        await resolved(client.kv.set(_KEY, json.dumps(self._shared()).encode(), overwrite=True))

    async def check(self, client: Any) -> None:
        job_s = json.loads(await resolved(client.kv.try_get(_KEY)) or "{}")
        for name, ours in self._shared().items():
            if job_s.get(name, ours) != ours:
                raise InvalidRequest(
                    f"{name} is {ours} here, but {job_s[name]} in the job; "
                    "it must be the same for every worker"
                )

    def _shared(self) -> dict[str, int | None]:
        return {
            "the protocol of coordsvc_client.jax": PROTOCOL,
            "steps": self.steps,
            "seed": self.seed,
            "checkpoints' every": self.checkpoints._every if self.checkpoints else None,
        }
