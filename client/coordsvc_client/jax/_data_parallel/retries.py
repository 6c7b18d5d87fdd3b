"""Says why a step is tried again, and counts how often."""

from collections.abc import Mapping
from dataclasses import dataclass

from coordsvc_client import Release
from coordsvc_client.jax._data_parallel.ballots import Ballot

_STEPS_REMEMBERED = 32


def why_aborted(release: Release, ballots: Mapping[int, Ballot], *, overdue: bool) -> str:
    if release.departed:
        cause = f"task {', '.join(map(str, release.departed[:8]))} dropped out"
        return f"{cause}, or was excluded after step_timeout" if overdue else cause
    said = {each: ballots[each].objection or "" for each in release.objected}
    # One member's trouble breaks its neighbours' connections, which explains nothing.
    telling = {why: each for each, why in said.items() if not why.startswith("the connection")}
    reasons = list(telling.items())[:2] or [(said[min(said)], min(said))]
    return ", and ".join(f"task {each} gave it up ({why})" for why, each in reasons)


@dataclass(frozen=True)
class RetryCounts:
    """They start afresh whenever the job gets further than it has ever been.

    Until then they add up, also across rollbacks to a checkpoint.
    """

    highest: int = -1
    counts: tuple[tuple[int, int], ...] = ()
    """Steps and their retries, the latest last."""

    def after_retry(self, step: int, rolled_back_from: int | None) -> "RetryCounts":
        highest = max(self.highest, step, rolled_back_from or 0)
        counts = dict(self.counts) if highest == self.highest else {}
        counts[step] = counts.pop(step, 0) + 1
        return RetryCounts(highest, tuple(counts.items())[-_STEPS_REMEMBERED:])

    @property
    def latest(self) -> int:
        return self.counts[-1][1]
