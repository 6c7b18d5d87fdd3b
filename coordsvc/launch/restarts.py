"""How often, and how soon, a failed worker is started again."""

_IN_A_ROW = 10
_FIRST_DELAY = 0.1
_LONGEST_DELAY = 5.0
_HEALTHY_RUN = 60.0


class Restarts:
    """One worker's budget: so many in all, or with None, ten in a row that come to nothing."""

    def __init__(self, in_all: int | None) -> None:
        self._renewable = in_all is None
        self._allowed = _IN_A_ROW if in_all is None else in_all
        self._used = 0
        self._free = ""
        """Why the latest restart did not count."""
        self._delay = _FIRST_DELAY

    def next_delay(
        self,
        ran_for: float,
        *,
        advanced: bool = False,
        preempted: bool = False,
        follows: str = "",
    ) -> float | None:
        """Uses up one restart, unless it is free. None if there is none left.

        `follows` names the mate whose end was the cause of this worker's.
        """
        if self._renewable and advanced:
            self._used = 0
        self._free = "after its preemption" if self._renewable and preempted else ""
        if follows:
            self._free = f"with its mate {follows}, which ended first,"
        if not self._free:
            if self._used >= self._allowed:
                return None
            self._used += 1
        delay = _FIRST_DELAY if ran_for >= _HEALTHY_RUN else self._delay
        self._delay = min(delay * 2, _LONGEST_DELAY)
        return delay

    @property
    def latest(self) -> str:
        return "restart " + (self._free or f"{self._used} of {self._allowed}")

    @property
    def limit(self) -> str:
        if self._renewable:
            return f"its {self._allowed} restarts with no step made (see --max-restarts)"
        return f"--max-restarts {self._allowed}"
