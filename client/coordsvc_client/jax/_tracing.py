"""What a chaos run sees of the traffic between workers, and can do to it."""

from contextlib import AbstractContextManager, nullcontext

from coordsvc_client import Client, SyncClient


class Tracer:
    """Outside a chaos run it does nothing. Any thread may call it."""

    def route(self, peer: int, host: str, port: int) -> tuple[str, int]:
        """Where to connect, to reach that task's data port."""
        return host, port

    def waiting(self, what: str) -> AbstractContextManager[object]:
        """Marks a wait for other workers, such as a "sum" or a "copy"."""
        return nullcontext()


def tracer_of(client: Client | SyncClient) -> Tracer:
    return Tracer()
