"""Blocking joins: whom a joiner asks for the state, when it stops trying, and what it has cost."""

from collections.abc import Iterator, Sequence

from coordsvc_client.jax._lockstep.events import RoundBegan

_TRIES = 5
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 2.0
_FIRST_ABSENCE, _LONGEST_ABSENCE = 0.5, 60.0
_WORTH_MENTIONING = 1.0
_REMEDY = "check that workers can reach each other's data_host"


def providers(joiner: int, sources: Sequence[int], joiners: Sequence[int]) -> list[int]:
    """Whom to ask for the state, in order.

    The first `len(sources)` joiners get a source each. Later ones ask earlier joiners too, so that
    the holders double with each copy, and one source can start a large job.
    """
    turn = joiners.index(joiner)
    holders = len(sources)
    while holders * 2 <= len(sources) + turn:
        holders *= 2
    first = [*sources, *joiners][len(sources) + turn - holders]
    offset = turn % len(sources)
    return list(dict.fromkeys([first, *sources[offset:], *sources[:offset]]))


class Holdups:
    """Tells of joins that have kept the members waiting."""

    def __init__(self) -> None:
        self._usual: float | None = None

    def after(self, rnd: RoundBegan, seconds: float) -> Iterator[str]:
        """For a round that has committed, in that time."""
        if not rnd.joined or rnd.cold:
            self._usual = seconds
        elif self._usual is not None and (held := seconds - self._usual) > _WORTH_MENTIONING:
            yield (
                f"in step {rnd.step} the members waited {held:.1f} s for a joiner to copy the "
                'state and compile; with join="background" they would train on meanwhile'
            )


class Setbacks:
    """Counts a worker's failures to take part. Each `on_` says why it must give up, if it must."""

    def __init__(self, patience: float) -> None:
        """A worker that has trained waits `patience` seconds for its links to come back."""
        self._patience = patience
        self._has_trained = False
        self._failed_copies = self._times_out = self._failed_rechecks = 0
        self._out_since = self._absence = 0.0
        self.back_at = 0.0
        """It stays out until then, even if its links pass their tests."""

    @property
    def pause(self) -> float:
        """Before the next check of its links."""
        failures = self._failed_rechecks + self._times_out - 1
        return min(_FIRST_PAUSE * 2.0 ** min(failures, _TRIES), _LONGEST_PAUSE)

    def on_commit(self) -> None:
        self._has_trained, self._times_out, self._absence = True, 0, 0.0

    def on_inner_steps(self) -> None:
        """Its links have worked, and a long window's commit may be minutes away."""
        self._has_trained = True

    def on_copy(self) -> None:
        self._failed_copies = 0

    def on_failed_copy(self, problem: str) -> str | None:
        self._failed_copies += 1
        return _failed_in_a_row(problem) if self._failed_copies >= _TRIES else None

    def on_giving_way(self, problem: str, now: float) -> str | None:
        """Each return may cost the others retries, so it stays out for longer each time."""
        if not self._times_out:
            self._out_since = now
        self._times_out += 1
        self._failed_rechecks, self.back_at = 0, now + self._absence
        self._absence = min(2 * self._absence or _FIRST_ABSENCE, _LONGEST_ABSENCE)
        return self._last_word(self._times_out, problem, now)

    def on_failed_recheck(self, problem: str, now: float) -> str | None:
        self._failed_rechecks += 1
        return self._last_word(self._failed_rechecks, problem, now)

    def _last_word(self, failures: int, problem: str, now: float) -> str | None:
        if failures < _TRIES:
            return None
        if not self._has_trained:
            return _failed_in_a_row(problem)  # More likely its set-up is wrong than the network.
        if (waited := now - self._out_since) < self._patience:
            return None
        return f"this worker has been cut off for {waited:.0f} s ({problem}); {_REMEDY}"


def _failed_in_a_row(problem: str) -> str:
    return (
        f"this worker has failed {_TRIES} times in a row to join the others ({problem}); {_REMEDY}"
    )
