"""How often, and how soon, a failed worker is started again."""

_FIRST_DELAY = 0.1
_LONGEST_DELAY = 5.0
_HEALTHY_RUN = 60.0


class Restarts:
    """One worker's budget."""

    def __init__(self, allowed: int) -> None:
        self.allowed = allowed
        self.used = 0
        self._delay = _FIRST_DELAY

    def next_delay(self, ran_for: float) -> float | None:
        """Uses up one restart. None if there is none left."""
        if self.used >= self.allowed:
            return None
        self.used += 1
        delay = _FIRST_DELAY if ran_for >= _HEALTHY_RUN else self._delay
        self._delay = min(delay * 2, _LONGEST_DELAY)
        return delay
