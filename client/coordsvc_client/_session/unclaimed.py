"""Side releases that crossed their caller's cancellation, kept for its retry.

The coordinator has given such a release, and would take the retry for a new use of the barrier.
"""

from coordsvc_proto import limits
from coordsvc_proto.messages import Released, SideBarrier

_Key = tuple[int, str]


class Unclaimed:
    def __init__(self) -> None:
        self._on_the_way: dict[_Key, Released] = {}
        """Delivered to a caller that may yet be cancelled before it wakes."""
        self._kept: dict[_Key, Released] = {}

    def on_delivery(self, request: SideBarrier, released: Released) -> None:
        self._on_the_way[side_key(request)] = released

    def on_return(self, request: SideBarrier) -> None:
        self._on_the_way.pop(side_key(request), None)

    def on_cancel(self, request: SideBarrier) -> None:
        if (released := self._on_the_way.pop(side_key(request), None)) is None:
            return
        self._kept[side_key(request)] = released
        while len(self._kept) > limits.MAX_UNCLAIMED_RELEASES or (
            sum(len(payload) for each in self._kept.values() for payload in each.payloads.values())
            > limits.MAX_UNCLAIMED_BYTES
        ):
            del self._kept[next(iter(self._kept))]

    def claim(self, request: SideBarrier) -> Released | None:
        return self._kept.pop(side_key(request), None)


def side_key(request: SideBarrier) -> _Key:
    return (request.round, request.name)
