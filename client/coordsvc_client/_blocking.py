"""The blocking client: the async one's own coroutines, run to their end in the calling thread."""

from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from coordsvc_client._client import Client, ClientBase, Incarnation
from coordsvc_client._host.blocking import run_blocking
from coordsvc_client._keys import KeyValueStore
from coordsvc_client._round import Round, RoundBase, TimeoutPolicy

_P = ParamSpec("_P")
_R = TypeVar("_R")


def _blocking(
    method: Callable[Concatenate[Any, _P], Coroutine[Any, Any, _R]],
) -> Callable[Concatenate[Any, _P], _R]:
    @wraps(method)
    def call(self: Any, /, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        return run_blocking(method(self._inner, *args, **kwargs))

    return call


class SyncRound(RoundBase):
    """`Round`, blocking."""

    def __init__(self, inner: Round) -> None:
        super().__init__(inner._state)
        self._inner = inner

    end = _blocking(Round.end)
    wait_departure = _blocking(Round.wait_departure)
    side_barrier = _blocking(Round.side_barrier)


class SyncKeyValueStore:
    """`client.kv`, blocking."""

    def __init__(self, inner: KeyValueStore) -> None:
        self._inner = inner

    set = _blocking(KeyValueStore.set)
    get = _blocking(KeyValueStore.get)
    try_get = _blocking(KeyValueStore.try_get)
    list = _blocking(KeyValueStore.list)
    delete = _blocking(KeyValueStore.delete)
    increment = _blocking(KeyValueStore.increment)


class SyncClient(ClientBase):
    """`Client`, blocking. `connect_sync` makes it. An interrupted wait counts as cancelled."""

    def __init__(self, incarnation: Incarnation) -> None:
        super().__init__(incarnation)
        self._inner = Client(incarnation)
        self.kv = SyncKeyValueStore(self._inner.kv)

    def begin_loop(
        self,
        *,
        step: int | None = None,
        timeout: float | None = 600,
        on_timeout: TimeoutPolicy = "fail",
        quorum_timeout: float | None = None,
    ) -> SyncRound:
        """See `Client.begin_loop`."""
        begin = self._inner.begin_loop(
            step=step, timeout=timeout, on_timeout=on_timeout, quorum_timeout=quorum_timeout
        )
        return SyncRound(run_blocking(begin))

    def loop(
        self,
        steps: int | None = None,
        *,
        start: int | Callable[[], int] = 0,
        timeout: float | None = 600,
        on_timeout: TimeoutPolicy = "fail",
        quorum_timeout: float | None = None,
    ) -> Iterator[SyncRound]:
        """See `Client.loop`."""
        rounds = self._inner.loop(
            steps,
            start=start,
            timeout=timeout,
            on_timeout=on_timeout,
            quorum_timeout=quorum_timeout,
        )
        # Unlike a generator, this can be asked again after it has raised, as the async loop can.
        return iter(lambda: run_blocking(_next_round(rounds)), None)

    barrier = _blocking(Client.barrier)
    drop_out = _blocking(Client.drop_out)
    abort = _blocking(Client.abort)
    wait_finished = _blocking(Client.wait_finished)
    status = _blocking(Client.status)


async def _next_round(rounds: AsyncIterator[Round]) -> SyncRound | None:
    rnd = await anext(rounds, None)
    return None if rnd is None else SyncRound(rnd)
