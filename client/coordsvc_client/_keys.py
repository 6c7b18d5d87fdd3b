"""A job's keys: `client.kv`."""

from coordsvc_client import _arguments as arguments
from coordsvc_client._session.caller import Caller
from coordsvc_proto import messages as m


class KeyValueStore:
    """Text keys and bytes values, shared by a job's clients.

    No call here drops the task out. A write that is cancelled may still take effect, once.
    """

    def __init__(self, caller: Caller) -> None:
        self._caller = caller

    async def set(self, key: str, value: bytes, *, overwrite: bool = False) -> None:
        """Raises `KeyExists` if the key is set and `overwrite` is not."""
        with arguments.checked:
            replace = arguments.truth(overwrite, "overwrite")
            request = m.SetKey(key, arguments.data(value, "value"), replace)
        await self._caller.call(request, m.Done)

    async def get(self, key: str, *, timeout: float | None = 600) -> bytes:
        """Waits until the key is set, or raises `KeyTimeout`."""
        with arguments.checked:
            request = m.GetKey(key, wait=True, timeout=arguments.seconds(timeout, "timeout"))
        return (await self._caller.call(request, m.KeyValues)).items[key]

    async def try_get(self, key: str) -> bytes | None:
        """The value, or None if the key is not set."""
        with arguments.checked:
            request = m.GetKey(key)
        return (await self._caller.call(request, m.KeyValues)).items.get(key)

    async def list(self, prefix: str) -> dict[str, bytes]:
        """The keys that start with `prefix`, sorted, with their values."""
        with arguments.checked:
            request = m.ListKeys(prefix)
        return dict(sorted((await self._caller.call(request, m.KeyValues)).items.items()))

    async def delete(self, key: str) -> None:
        """Does nothing if the key is not set."""
        with arguments.checked:
            request = m.DeleteKey(key)
        await self._caller.call(request, m.Done)

    async def increment(self, key: str, by: int = 1) -> int:
        """Adds atomically and returns the sum. The value is ASCII decimal; unset counts as 0."""
        with arguments.checked:
            request = m.IncrementKey(key, arguments.integer(by, "by"))
        return int((await self._caller.call(request, m.KeyValues)).items[key])
