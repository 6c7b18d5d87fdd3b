"""When to try to connect again, and when to give up."""

import math
from collections.abc import Callable

_FIRST_DELAY = 0.02
_GROWTH = 1.6
_LONGEST_DELAY = 1.0
_SHORTEST_ATTEMPT = 0.5
_FIRST_ATTEMPT = 5.0
_LONGEST_ATTEMPT = 60.0


class Outage:
    """From the loss of a connection, or the start, until the next Welcome."""

    def __init__(self, now: float, timeout: float | None, jitter: Callable[[], float]) -> None:
        self._deadline = math.inf if timeout is None else now + timeout
        self._jitter = jitter
        self._delay = _FIRST_DELAY
        self._attempt = _FIRST_ATTEMPT
        self._attempt_ends = math.inf

    def attempt_timeout(self, now: float) -> float:
        """It grows when used up, so a black hole is given up on soon, and a busy server is not."""
        if now >= self._attempt_ends:
            self._attempt = min(self._attempt * _GROWTH, _LONGEST_ATTEMPT)
        timeout = max(min(self._attempt, self._deadline - now), _SHORTEST_ATTEMPT)
        self._attempt_ends = now + timeout
        return timeout

    def longest_attempt(self, now: float) -> float:
        """At a server that is known to be up."""
        return max(min(_LONGEST_ATTEMPT, self._deadline - now), _SHORTEST_ATTEMPT)

    def delay_after_failure(self, now: float) -> float | None:
        """None when the time is up."""
        if now >= self._deadline:
            return None
        delay = self._delay * (0.5 + self._jitter() / 2)
        self._delay = min(self._delay * _GROWTH, _LONGEST_DELAY)
        return min(delay, self._deadline - now)
