"""A process's bond with the rest of its group. It ends the process when one of them is gone.

A collective that lacks a process waits for ever, and no exception or signal handler gets a thread
out of it. So the only way on is for the whole group to restart.
"""

import logging
import math
import os
import threading
import time
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, ClassVar

import jax

from coordsvc_client import Client, CoordinationError, InvalidRequest, JobStatus
from coordsvc_client._host.exits import ENDED_WITH_GROUP, is_normal_exit
from coordsvc_client.jax._arguments import or_none
from coordsvc_client.jax._errors import MateGone, describe
from coordsvc_client.jax._executor import Executor
from coordsvc_client.jax._group.exchange import Exchange, Words
from coordsvc_client.jax._group.meeting import Meeting

_log = logging.getLogger("coordsvc_client.jax")

# For a process that is about to raise the same error as its mate.
_GRACE = 0.6
# JAX aborts the others when the first process ends, so that one lets them go first.
_FIRST_S_GRACE = 1.4
_POLL_INTERVAL = 0.5
# Gloo may raise a moment before the link tells of the same death.
_TIME_TO_HEAR = 0.3


class Mates:
    current: ClassVar["Mates | None"] = None
    """Those of the `distributed` block that this process is in."""

    def __init__(self, client: Client) -> None:
        assert client.task_id is not None
        assert client.group_rank is not None
        self.rank = client.group_rank
        first = client.task_id - self.rank
        self._tasks = range(first, first + client.group_size)
        self._client = client
        self._executor = Executor()
        self._exchange: Exchange | None = None
        self._failure: Future[tuple[str, float]] = Future()
        """Why this process must end, and since when."""
        self._grace = _GRACE
        self._is_leaving = self._has_failed = self._has_shared_notice = False

    def meet(self, host: str, timeout: float) -> Future[None]:
        met: Future[None] = Future()

        async def meet_and_watch() -> None:
            try:
                links = await Meeting(self._client, timeout, lambda: self._is_leaving).hold(host)
                self._exchange = Exchange(links, self.rank, self._tasks, self)
                if self._is_leaving:
                    self._exchange.close()
                incarnations = self.gather("incarnations", self._client.incarnation)
            except BaseException as error:
                met.set_exception(error)
                return
            met.set_result(None)
            with suppress(CoordinationError):  # The program hears of that from its own calls.
                await self._watch(dict(zip(self._tasks, incarnations or (), strict=True)))

        met.set_running_or_notify_cancel()
        self._executor.start("watching the group", meet_and_watch)
        return met

    def give(self, topic: str, word: Any) -> Future[Words]:
        """Gives this process's word, any JSON value, and gets all the group's: see `Tally`."""
        assert self._exchange is not None
        return self._exchange.give(topic, word)

    def withdraw(self, topic: str) -> None:
        assert self._exchange is not None
        self._exchange.withdraw(topic)

    def gather(self, topic: str, word: Any, timeout: float = math.inf) -> Words:
        """`give`, blocking. None if the time ran out."""
        if not wait([words := self.give(topic, word)], or_none(timeout)).done:
            self.withdraw(topic)
        return words.result()

    @property
    def linked(self) -> list[int]:
        return self._exchange.linked if self._exchange else []

    def leave(self, error: BaseException | None) -> None:
        """Tells the others. If the error only follows from a mate's end, this process ends now."""
        if isinstance(error, MateGone | jax.errors.JaxRuntimeError | ValueError):
            is_ours = isinstance(error, InvalidRequest)
            if not is_ours and wait([self._failure], _TIME_TO_HEAR).done:
                self._grace = 0
                threading.Event().wait()  # For `on_tick`.
        self._is_leaving, self._has_failed = True, not is_normal_exit(error)
        if self._exchange is not None:
            failure = error and self._has_failed and f"has failed: {describe(error)}"
            self._exchange.leave(failure or None)

    def close(self) -> None:
        """After a failure its links stay open, so that the first process can wait for its exit."""
        self._is_leaving = True
        if self._exchange is not None and not (self._has_failed and self.linked):
            self._exchange.close()
        self._executor.close()

    def on_notice(self) -> None:
        self._has_shared_notice = True
        self._client.notify_preemption()

    def on_failure(self, cause: str) -> None:
        if not self._failure.done():
            self._failure.set_result((cause, time.monotonic()))

    def on_tick(self) -> None:
        # The coordinator passes it on too, but the group must save even if that is away.
        has_notice = self._client.preemption_notice is not None
        if has_notice and self._exchange and not self._has_shared_notice:
            self._has_shared_notice = True
            self._exchange.share_notice()
        if self._is_leaving:
            if self._exchange and not self.linked:
                self._exchange.close()
        elif self._failure.done():
            grace = _FIRST_S_GRACE if self.rank == 0 and self.linked else self._grace
            if time.monotonic() >= self._failure.result()[1] + grace:
                self._end()

    async def _watch(self, incarnations: dict[int, int]) -> None:
        """For a mate that is frozen or whose machine has vanished, and so closes no link."""
        while not self._is_leaving:
            await self._executor.sleep(_POLL_INTERVAL)
            if cause := self._missing_mate(await self._client.status(brief=True), incarnations):
                self.on_failure(cause)
                return

    def _missing_mate(self, job: JobStatus, incarnations: dict[int, int]) -> str | None:
        assert self._exchange is not None
        for task_id, task in job.tasks.items():
            if task.incarnation > incarnations[task_id]:
                return f"task {task_id}, of the same group, has restarted"
            # While the job is cold, this group may hold the only state, and be whole after all.
            is_missed = task.state == "lost" and job.state == "running"
            if is_missed and not self._exchange.has_left(task_id):
                return f"task {task_id}, of the same group, is lost, and the job goes on without it"
        return None

    def _end(self) -> None:
        threading.Timer(0.2, os._exit, [ENDED_WITH_GROUP]).start()  # The log may block.
        cause = self._failure.result()[0]
        _log.warning("task %d ends, to restart with its group: %s", self._client.task_id, cause)
        os._exit(ENDED_WITH_GROUP)


def check_processes(client: Client) -> None:
    """Each process must be the rank of JAX that it is of its group."""
    theirs, ours = (
        (jax.process_index(), jax.process_count()),
        (client.group_rank, client.group_size),
    )
    if theirs == ours:
        return
    if client.group_size == 1:
        remedy = f"give every task group_size={theirs[1]}, or leave out jax.distributed"
    else:
        remedy = "start JAX with `with distributed(client):`, before it is first used"
    raise InvalidRequest(
        f"task {client.task_id} is process {theirs[0]} of JAX's {theirs[1]}, but rank {ours[0]} "
        f"of a group of {ours[1]}; {remedy}"
    )
