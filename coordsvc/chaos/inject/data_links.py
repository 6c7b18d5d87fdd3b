"""The links between workers' data ports: a proxy for each pair of tasks, and what breaks them."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from coordsvc.chaos.inject.proxy import Proxy
from coordsvc_proto.net.address import Address

_Pair = frozenset[int]


@dataclass(eq=False)
class Breakage:
    tasks: frozenset[int]
    """Two, for the link between them, or one, for all of its links."""
    silent: bool
    hindered_before: dict[_Pair, int] = field(default_factory=dict)

    def covers(self, pair: _Pair) -> bool:
        return self.tasks <= pair


class DataLinks:
    """A breakage lasts through restarts, and holds for links that are opened later."""

    def __init__(self) -> None:
        self._proxies: dict[_Pair, Proxy] = {}
        self._breakages: list[Breakage] = []

    @property
    def ever_used(self) -> bool:
        return bool(self._proxies)

    async def route(self, task: int, peer: int, target: Address) -> Address:
        if (pair := frozenset((task, peer))) not in self._proxies:
            self._proxies[pair] = Proxy()
            self._apply(pair)
        return await self._proxies[pair].route_to(target)

    def peers_of(self, task: int) -> list[int]:
        """Those with which it has a connection open."""
        in_use = (pair for pair, proxy in self._proxies.items() if task in pair and proxy.ends)
        return sorted(peer for pair in in_use for peer in pair - {task})

    def sever(self, tasks: tuple[int, ...], *, silent: bool) -> Breakage:
        """Resets their connections, new ones too. With `silent`, it lets no byte through."""
        self._breakages.append(breakage := Breakage(frozenset(tasks), silent))
        for pair in self._pairs_under(breakage):
            breakage.hindered_before[pair] = self._proxies[pair].hindered
            self._apply(pair)
        return breakage

    def was_felt(self, breakage: Breakage) -> bool:
        """Whether it has met any connection or byte so far."""
        return any(
            self._proxies[pair].hindered > breakage.hindered_before.get(pair, 0)
            for pair in self._pairs_under(breakage)
        )

    def heal(self, breakage: Breakage) -> None:
        self._breakages.remove(breakage)
        for pair in self._pairs_under(breakage):
            self._apply(pair)

    def close(self) -> None:
        for proxy in self._proxies.values():
            proxy.close()

    def _pairs_under(self, breakage: Breakage) -> Iterator[_Pair]:
        return filter(breakage.covers, self._proxies)

    def _apply(self, pair: _Pair) -> None:
        proxy = self._proxies[pair]
        if not (breakages := [each for each in self._breakages if each.covers(pair)]):
            proxy.heal()
        elif all(each.silent for each in breakages):
            proxy.refusing = False
            proxy.black_hole()
        else:
            proxy.cut()
