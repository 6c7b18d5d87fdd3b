"""Links a group's first process with each of the others.

Only a connection that is open counts, so no address or key of an earlier start can mislead them.
"""

import json
import math
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from queue import SimpleQueue

from coordsvc_client import BarrierTimeout, Client, JobFinished
from coordsvc_client.jax._errors import StepAborted
from coordsvc_client.jax._mesh.directory import Directory
from coordsvc_client.jax._mesh.links import Link, WaitLimit
from coordsvc_client.jax._mesh.port import DataPort, Endpoint, Purpose

_ADDRESS_KEY = "coordsvc.jax/group/{}"
_ALL_ARE_HERE = b"\1"
_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 0.25
# The address may be that of a machine which is gone, and a new one may be there by now.
_DIAL_TIMEOUT = 2.0


class Meeting:
    """It blocks, so give it an event loop of its own."""

    def __init__(self, client: Client, timeout: float, is_called_off: Callable[[], bool]) -> None:
        assert client.task_id is not None
        assert client.group_rank is not None
        self._client, self._me = client, client.task_id
        self._first = client.task_id - client.group_rank
        self._key = _ADDRESS_KEY.format(client.group)
        self._timeout, self._deadline = timeout, time.monotonic() + timeout
        self._is_called_off = is_called_off
        self._pause = _FIRST_PAUSE
        self._links: dict[int, Link] = {}

    async def hold(self, host: str) -> dict[int, Link]:
        """By the rank at the other end."""
        secret = await Directory(self._client).secret()
        try:
            with closing(
                DataPort(host, self._me, secret, encrypted=self._client.encrypted)
            ) as port:
                await (self._receive(port) if self._me == self._first else self._call(port))
        except BaseException:
            for link in self._links.values():
                link.close()
            raise
        return self._links

    async def _receive(self, port: DataPort) -> None:
        others, links = range(1, self._client.group_size), self._links
        callers: SimpleQueue[tuple[int, Link]] = SimpleQueue()

        def take(rank: int, link: Link) -> None:
            callers.put((rank, link))

        def admit(sender: int, _: int) -> Callable[[Link], None] | None:
            return partial(take, rank) if (rank := sender - self._first) in others else None

        port.serve(Purpose.MATES, admit)
        await self._client.kv.set(self._key, json.dumps(port.endpoint).encode(), overwrite=True)
        try:
            while missing := [rank for rank in others if rank not in links]:
                await self._wait_for(missing)
                while not callers.empty():
                    rank, link = callers.get()
                    if rank in links:
                        links[rank].close()
                    links[rank] = link
                for rank in [rank for rank, link in links.items() if _hear(link) is None]:
                    links.pop(rank).close()
        finally:
            port.serve(Purpose.MATES, None)
            while not callers.empty():
                callers.get()[1].close()
        for link in links.values():
            with suppress(StepAborted):  # Whoever reads it next finds it closed.
                link.send(_ALL_ARE_HERE, WaitLimit(math.inf))

    async def _call(self, port: DataPort) -> None:
        links, called, problem = self._links, None, ""
        while not (heard := _hear(links[0]) if links else None):
            if (address := await self._client.kv.try_get(self._key)) != called or heard is None:
                if links:
                    links.pop(0).close()
                if (called := address) is not None:
                    try:
                        first, limit = Endpoint(*json.loads(called)), WaitLimit(_DIAL_TIMEOUT)
                        links[0] = port.dial(first, Purpose.MATES, 0, limit)
                    except StepAborted as error:
                        problem = f" ({error})"
            await self._wait_for([] if links else [0], "" if links else problem)

    async def _wait_for(self, ranks: list[int], problem: str = "") -> None:
        """With no ranks, it has reached the first process, and some other has not."""
        if (job := await self._client.status(brief=True)).state == "finished":
            raise JobFinished(f"job {job.name!r} has finished while this task waited for its group")
        if time.monotonic() < self._deadline and not self._is_called_off():
            time.sleep(self._pause)
            self._pause = min(1.2 * self._pause, _LONGEST_PAUSE)
            return
        tasks = range(self._first, self._first + self._client.group_size)
        missing = tuple(self._first + rank for rank in ranks)
        error = BarrierTimeout(
            f"group {self._client.group} needs all of tasks {tasks[0]} to {tasks[-1]}, and after "
            f"{self._timeout:g} s it lacks {list(missing) or 'some'}{problem}; start them, check "
            "that they can reach its first task's COORDSVC_DATA_HOST, or raise timeout"
        )
        error.missing, error.arrived = missing, tuple(x for x in tasks if x not in missing)
        raise error


def _hear(link: Link) -> int | None:
    """Takes a byte, if there is one. None if the link has closed."""
    with suppress(StepAborted):
        return link.receive_some(memoryview(bytearray(1)))
    return None
