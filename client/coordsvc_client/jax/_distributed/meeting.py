"""How the tasks agree on the address of JAX's service, and tell task 0 when it may stop that.

A set-up barrier would replay a dead service's address to a restarted task, so this uses keys. Each
other task posts a ticket that is new for each entry. Once all are there, task 0 answers each under
a key named after it, which the task deletes when it has left JAX.

A process that has been in an earlier runtime is refused if another has not: in jaxlib 0.12, a
collective between two such processes hangs.
"""

import secrets
import time
from collections.abc import Awaitable, Callable
from typing import Any

from coordsvc_client import BarrierTimeout, InvalidRequest, JobStatus, KeyTimeout
from coordsvc_client.jax._arguments import or_none
from coordsvc_client.jax._executor import resolved

_TICKETS = "coordsvc.jax/distributed/ticket/"
_ANSWERS = "coordsvc.jax/distributed/answer/"
_PREEMPTED = "coordsvc.jax/distributed/preempted"
_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 0.5
_REFUSED = b""
TOO_OLD = (
    "another task has restarted since this process was last inside distributed(), and JAX's "
    "collectives cannot take it back; exit with a failure, to be restarted too"
)


class Meeting:
    _held_before = 0
    """In this process."""

    def __init__(self, client: Any, size: int, sleep: Callable[[float], Awaitable[None]]) -> None:
        self._client = client
        self._size = size
        self._sleep = sleep
        self._age = Meeting._held_before
        self._ticket = f"{client.task_id}/{client.incarnation}/{self._age}/{secrets.token_hex(8)}"
        self._guests: dict[int, str] = {}

    async def invite(self, address: str, timeout: float) -> None:
        """Task 0 waits until all the others wait, and gives them the address."""
        kv = self._client.kv
        for stale in await resolved(kv.list(_ANSWERS)):
            await resolved(kv.delete(stale))
        waiting: dict[int, str] = {}

        async def missing() -> list[int]:
            nonlocal waiting
            waiting = await self._refuse_the_old(await self._waiting())
            return [each for each in range(1, self._size) if each not in waiting]

        if await self._until_none(missing, timeout):
            raise self._timeout({0, *waiting}, await self._status(), timeout)
        self._guests = waiting
        await resolved(kv.delete(_PREEMPTED))
        Meeting._held_before += 1
        for ticket in waiting.values():
            await resolved(kv.set(_ANSWERS + ticket, address.encode(), overwrite=True))

    async def join(self, timeout: float) -> str:
        """Any other task waits for the address."""
        kv, key = self._client.kv, f"{_TICKETS}{self._client.task_id}"
        await resolved(kv.set(key, self._ticket.encode(), overwrite=True))
        try:
            address: bytes = await resolved(
                kv.get(_ANSWERS + self._ticket, timeout=or_none(timeout))
            )
        except KeyTimeout:
            arrived, status = set(await self._waiting()), await self._status()
            if len(arrived) < self._size - 1 and _is_present(status, 0):
                arrived.add(0)  # It is silent until the others are all there.
            raise self._timeout(arrived, status, timeout) from None
        await resolved(kv.delete(key))
        if address == _REFUSED:
            raise InvalidRequest(TOO_OLD)
        Meeting._held_before += 1
        return address.decode()

    async def share_any_notice(self) -> None:
        """A preempted task comes back only with all the others, so none may leave as done."""
        client = self._client
        if client.preemption_notice is not None:
            # The status forgets the notice when this task restarts.
            await resolved(client.kv.set(_PREEMPTED, b"", overwrite=True))
            return
        tasks = (await self._status()).tasks
        noticed = any(tasks[each].has_preemption_notice for each in tasks if each < self._size)
        if noticed or await resolved(client.kv.try_get(_PREEMPTED)) is not None:
            client.notify_preemption()

    async def say_goodbye(self) -> None:
        for key in (f"{_TICKETS}{self._client.task_id}", _ANSWERS + self._ticket):
            await resolved(self._client.kv.delete(key))

    async def see_off(self, timeout: float) -> list[int]:
        """Task 0 waits until the others have left JAX or died. Returns those that have not."""

        async def inside() -> list[int]:
            answers = await resolved(self._client.kv.list(_ANSWERS))
            status = await self._status()
            return [
                task_id
                for task_id, ticket in self._guests.items()
                if _ANSWERS + ticket in answers and _is_live(status, ticket)
            ]

        return await self._until_none(inside, timeout) if self._guests else []

    @property
    def has_guests(self) -> bool:
        return bool(self._guests)

    async def _status(self) -> JobStatus:
        status: JobStatus = await resolved(self._client.status())
        return status

    async def _waiting(self) -> dict[int, str]:
        posted = await resolved(self._client.kv.list(_TICKETS))
        status = await self._status()
        tickets = [ticket for each in posted.values() if _is_live(status, ticket := each.decode())]
        waiting = {int(ticket.partition("/")[0]): ticket for ticket in tickets}
        return {each: waiting[each] for each in waiting if not status.tasks[each].reconnecting}

    async def _refuse_the_old(self, waiting: dict[int, str]) -> dict[int, str]:
        """Returns the others."""
        ages = {task_id: int(ticket.split("/")[2]) for task_id, ticket in waiting.items()}
        youngest = min([self._age, *ages.values()])
        for task_id, ticket in waiting.items():
            if ages[task_id] > youngest:
                await resolved(self._client.kv.set(_ANSWERS + ticket, _REFUSED, overwrite=True))
        if self._age > youngest:
            raise InvalidRequest(TOO_OLD)
        return {each: ticket for each, ticket in waiting.items() if ages[each] == youngest}

    async def _until_none(
        self, find: Callable[[], Awaitable[list[int]]], timeout: float
    ) -> list[int]:
        deadline, pause = time.monotonic() + timeout, _FIRST_PAUSE
        while (found := await find()) and (left := deadline - time.monotonic()) > 0:
            await self._sleep(min(pause, left))
            pause = min(pause * 2, _LONGEST_PAUSE)
        return found

    def _timeout(self, arrived: set[int], status: JobStatus, timeout: float) -> BarrierTimeout:
        missing = tuple(each for each in range(self._size) if each not in arrived)
        remedy = (
            "start them, or raise timeout. A restarted task gets in only when all the others have "
            "restarted too"
        )
        if done := [each for each in missing if _state(status, each) == "done"]:
            remedy = (
                f"tasks {done!r:.200} have left as done, and no launcher restarts those. When one "
                "task fails or is preempted, let every task exit with a failure"
            )
        error = BarrierTimeout(
            f"jax.distributed needs all {self._size} tasks, and after {timeout:g} s it lacks "
            f"{list(missing)!r:.200}; {remedy}"
        )
        error.missing, error.arrived = missing, tuple(sorted(arrived))
        return error


def _state(status: JobStatus, task_id: int) -> str | None:
    task = status.tasks.get(task_id)
    return None if task is None else task.state


def _is_present(status: JobStatus, task_id: int) -> bool:
    return _state(status, task_id) in ("synced", "unsynced")


def _is_live(status: JobStatus, ticket: str) -> bool:
    task_id, incarnation = map(int, ticket.split("/")[:2])
    return _is_present(status, task_id) and status.tasks[task_id].incarnation == incarnation
