"""What a chaos run sees of the traffic between workers, and can do to it."""

from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

from coordsvc_client import Client, SyncClient

if TYPE_CHECKING:
    from coordsvc_client._host.probe import Probe


class Tracer:
    """Outside a chaos run it does nothing. Any thread may call it."""

    def route(self, peer: int, host: str, port: int) -> tuple[str, int]:
        """Where to connect, to reach that task's data port."""
        return host, port

    def waiting(self, what: str) -> AbstractContextManager[object]:
        """Marks a wait for other workers, such as a "sum" or a "copy"."""
        return nullcontext()

    def joining(self, stage: str, behind: int) -> AbstractContextManager[object]:
        """Marks a joiner's work in the background."""
        lag = f", {behind:,} step{'s' * (behind > 1)} behind" if behind else ""
        return self.waiting(f"join: {stage}{lag}")


class _ProbeTracer(Tracer):
    def __init__(self, probe: "Probe") -> None:
        self._probe = probe

    def route(self, peer: int, host: str, port: int) -> tuple[str, int]:
        return self._probe.route(peer, host, port)

    def waiting(self, what: str) -> AbstractContextManager[object]:
        return self._probe.waiting(what)


def tracer_of(client: Client | SyncClient) -> Tracer:
    probe = client._incarnation.probe
    return Tracer() if probe is None else _ProbeTracer(probe)
