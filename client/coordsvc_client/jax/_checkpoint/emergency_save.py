"""Saves for a preempted worker when no round can: too few are left, or the coordinator is away."""

import threading
from collections.abc import Callable
from concurrent.futures import wait
from typing import Any

from coordsvc_client import JobStatus
from coordsvc_client.jax._arrays.snapshot import Snapshot
from coordsvc_client.jax._checkpoint.saver import Saver
from coordsvc_client.jax._executor import resolved_here, spawn

_POLL_INTERVAL = 0.5
_COORDINATOR_PATIENCE = 3.0


class Rescue:
    def __init__(self, client: Any, saver: Saver, held: Callable[[], Snapshot]) -> None:
        self.between_rounds = False
        self._client = client
        self._saver = saver
        self._held = held
        self._first_step = held().step
        self._closed = threading.Event()
        spawn("coordsvc-rescue", self._keep_watch)

    def save_if_stranded(self) -> bool:
        """Blocks. Says whether the job lacks its quorum."""
        status: JobStatus = resolved_here(self._client.status())
        if stranded := status.synced < status.min_tasks:
            self._save()
        return stranded

    def close(self) -> None:
        self._closed.set()

    def _save(self) -> None:
        if (state := self._held()).step > self._first_step and not self._saver.handed_over:
            self._saver.save_alone(state)

    def _keep_watch(self) -> None:
        while not self._closed.wait(_POLL_INTERVAL):
            if self._client.preemption_notice is None:
                continue
            ping = spawn("coordsvc-ping", lambda: resolved_here(self._client.kv.try_get("ping")))
            if not wait([ping], _COORDINATOR_PATIENCE).done:
                self._save()
            ping.result()
            # It stays in the job while it saves, since a joiner may yet come and take its state.
            if self.between_rounds and self.save_if_stranded() and self.between_rounds:
                resolved_here(self._client.drop_out())  # Its begin_loop now raises Preempted.
                return
