"""Which client is behind each link."""

from coordsvc.core.events import Link


class Links:
    def __init__(self) -> None:
        self._streams: dict[int, dict[int, tuple[str, int]]] = {}

    def get(self, link: Link) -> tuple[str, int] | None:
        """The job and the client's id."""
        slots = self._streams.get(link.stream)
        return slots.get(link.slot) if slots else None

    def on_stream(self, stream: int) -> list[Link]:
        return [Link(stream, slot) for slot in self._streams.get(stream, ())]

    def add(self, link: Link, job: str, client_id: int) -> None:
        self._streams.setdefault(link.stream, {})[link.slot] = (job, client_id)

    def discard(self, link: Link) -> None:
        if slots := self._streams.get(link.stream):
            slots.pop(link.slot, None)
            if not slots:
                del self._streams[link.stream]
