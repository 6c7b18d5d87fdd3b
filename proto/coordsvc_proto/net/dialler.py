"""Which address to try next, for how long, and when to pause or give up.

A state machine with no I/O and no clock. The client, the relay and the commands each drive one:
they ask for the next step, carry it out in their own way, and say what came of it.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from coordsvc_proto.net.address import Address
from coordsvc_proto.net.backoff import Outage


class Resolve(NamedTuple):
    """Look the name up, and call `resolved`."""

    named: Address


class Dial(NamedTuple):
    """Try to connect. Call `connected` if that works, and `ended` when it is over either way."""

    named: Address
    numeric: Address
    timeout: float
    timeout_if_busy: float
    """For a server that is known to be up."""


class Pause(NamedTuple):
    """Every address has failed. Wait this long, or until a `redirect`."""

    seconds: float
    outage_seconds: float


class GiveUp(NamedTuple):
    outage_seconds: float


class Dialler:
    def __init__(
        self, addresses: Sequence[Address], timeout: float | None, jitter: Callable[[], float]
    ) -> None:
        """`timeout` bounds each outage. However short it is, each address is tried once."""
        self.failure = "not tried yet"
        """Why the latest attempt or connection ended."""
        self.has_connected = False
        self._addresses = list(addresses)
        self._timeout = timeout
        self._jitter = jitter
        self._outage: Outage | None = None
        self._outage_began = 0.0
        self._untried: deque[tuple[Address, Address | None]] | None = None
        """The rest of this pass over the addresses. None between two passes."""
        self._postponed: set[Address] = set()
        self._current: Address | None = None
        self._redirected_to: Address | None = None

    @property
    def where(self) -> str:
        return ",".join(map(str, self._addresses))

    @property
    def may_postpone(self) -> bool:
        return len(self._addresses) > 1 and self._current not in self._postponed

    def next_step(self, now: float) -> Resolve | Dial | Pause | GiveUp:
        if self._outage is None:
            self._outage, self._outage_began = Outage(now, self._timeout, self._jitter), now
        if self._untried is None:
            self._untried = self._begin_pass()
        while self._untried:
            named, numeric = self._untried.popleft()
            if self._redirected_to in (None, named):
                self._current = named
                if numeric is None:
                    return Resolve(named)
                timeout = self._outage.attempt_timeout(now)
                return Dial(named, numeric, timeout, self._outage.longest_attempt(now))
        self._untried = self._current = None
        if (delay := self._outage.delay_after_failure(now)) is None:
            return GiveUp(now - self._outage_began)
        return Pause(0 if self._redirected_to else delay, now - self._outage_began)

    def resolved(self, found: Sequence[Address] | OSError) -> None:
        assert self._current is not None
        assert self._untried is not None
        if isinstance(found, OSError):
            self.failure = f"cannot resolve {self._current.host}: {found}"
        else:
            self._untried.extendleft((self._current, numeric) for numeric in reversed(found))

    def connected(self) -> None:
        """The outage is over. The address that worked is the first to be tried in the next."""
        assert self._current is not None
        self._start_with(self._current)
        self.has_connected = True
        self._outage = self._untried = None

    def ended(self, why: str) -> None:
        self.failure = why

    def postpone(self) -> None:
        """Leaves this address, which is silent, until the others have been tried."""
        assert self._current is not None
        assert self._untried is not None
        while self._untried and self._untried[0][0] == self._current:
            self._untried.popleft()
        self._untried.append((self._current, None))
        self._postponed.add(self._current)

    def redirect(self, named: Address) -> bool:
        """Goes there next, and with no pause. Says whether to abandon the step under way."""
        self._redirected_to = named
        return self._current != named

    def _begin_pass(self) -> deque[tuple[Address, Address | None]]:
        if self._redirected_to is not None:
            self._start_with(self._redirected_to)
        self._redirected_to = None
        self._postponed.clear()
        return deque((named, None) for named in self._addresses)

    def _start_with(self, first: Address) -> None:
        index = self._addresses.index(first)
        self._addresses = self._addresses[index:] + self._addresses[:index]
