"""What `Meeting` is for a whole job, for one group. It goes by their links, and not by keys."""

import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from math import inf
from typing import Any

from coordsvc_client import Client, InvalidRequest
from coordsvc_client.jax._arguments import own_host
from coordsvc_client.jax._distributed.meeting import TOO_OLD
from coordsvc_client.jax._group.mates import Mates

_PAUSE = 0.02


class GroupMeeting:
    _held_before = 0
    """In this process."""

    def __init__(
        self,
        client: Client,
        sleep: Callable[[float], Awaitable[None]],
        result: Callable[[Future[Any], float], Awaitable[Any]],
    ) -> None:
        self._client, self._sleep, self._result = client, sleep, result
        self.mates = Mates.current = Mates(client)

    async def invite(self, address: str, timeout: float) -> None:
        await self._meet(address, timeout)

    async def join(self, timeout: float) -> str:
        return await self._meet("", timeout)

    @property
    def has_guests(self) -> bool:
        return self.mates.rank == 0 and bool(self.mates.linked)

    async def see_off(self, timeout: float) -> list[int]:
        """Each closes its link when it has left JAX."""
        deadline = time.monotonic() + timeout
        while self.mates.linked and time.monotonic() < deadline:
            await self._sleep(_PAUSE)
        return self.mates.linked

    async def say_goodbye(self) -> None:
        self.close()

    async def share_any_notice(self) -> None:
        """The mates have done so all along."""

    def close(self) -> None:
        self.mates.close()
        Mates.current = None

    async def _meet(self, address: str, timeout: float) -> str:
        await self._result(self.mates.meet(own_host(self._client), timeout), inf)
        age = GroupMeeting._held_before
        words = await self._result(self.mates.give("distributed", [address, age]), inf)
        if age > min(each for _, each in words):
            raise InvalidRequest(TOO_OLD)
        GroupMeeting._held_before += 1
        return str(words[0][0])
