"""The barriers of `train`, at which a member that is late is excluded."""

import json
import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from coordsvc_client import BarrierTimeout, Release
from coordsvc_client.jax._arguments import or_none
from coordsvc_client.jax._data_parallel.options import Options
from coordsvc_client.jax._data_parallel.retries import stop_job
from coordsvc_client.jax._executor import resolved

_log = logging.getLogger("coordsvc_client.jax")

# After a timeout in the ring, the healthy members need this long to reach the barrier.
_TIME_TO_ARRIVE = 5.0

Said = dict[str, Any]


class Meetings:
    def __init__(self, client: Any, options: Options) -> None:
        self._client = client
        self._options = options

    async def meet(
        self, name: str, said: Said, timeout: float, *, ok: bool = True
    ) -> tuple[Release, dict[int, Said]]:
        """The release, and what each of its members said."""
        payload = json.dumps(said).encode() if said else None
        arrive = partial(self._client.barrier, name, ok=ok, payload=payload, on_timeout="exclude")
        usual = self._options.step_timeout
        timeouts = iter([timeout + min(_TIME_TO_ARRIVE, usual)])
        release: Release = await self.insist(lambda: arrive(timeout=or_none(next(timeouts, usual))))
        heard = {id_: json.loads(each) for id_, each in release.payloads.items()}
        return release, {id_: heard.get(id_, {}) for id_ in release.members}

    async def insist(self, arrive: Callable[[], Any]) -> Any:
        """A minority may not exclude the rest, so it can only wait again."""
        timeouts = 0
        while True:
            try:
                return await resolved(arrive())
            except BarrierTimeout as error:
                if self._client.task_id in error.missing:
                    continue  # News of a timeout that this worker caused.
                _log.warning("most of the workers are late: %s", error)
                if (timeouts := timeouts + 1) > (allowed := self._options.max_retries):
                    what = "a step has timed out again and again"
                    await stop_job(self._client, what, allowed, "most of the workers are stuck")
