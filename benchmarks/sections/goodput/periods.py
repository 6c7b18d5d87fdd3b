"""What one kill has cost, from the log of the steps that the workers began."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

from benchmarks.processes import require
from benchmarks.steps import Begun, progress_between

# A new process's first steps are slow for all, as they compare states and fault memory in.
_STEPS_TO_SETTLE = 4


class Period(NamedTuple):
    """From one kill to the next."""

    seconds: float
    steps: int
    usual_step: float
    """The mean of the undisturbed steps on either side of the kill."""
    windfall: float
    """Seconds that short-handed steps saved. Fewer workers share the cores, so they are quicker."""
    longest_try: float | None
    """Of a survivor at a step, from the kill to the end of the joiner's first step as a member."""
    absence: float
    redone: int


def periods(log: Sequence[Begun], moments: Sequence[float], workers: int) -> list[Period]:
    """`moments` has the end of the warm-up, each kill, and the end."""
    tries = defaultdict(list)
    for each in log:
        tries[each.pid].append(each.time)
    steps, found = _steps(log), []
    calm_since = moments[0]
    for kill, end in pairwise(moments[1:]):
        newcomers = [times for times in tries.values() if kill < times[0] < end]
        require(newcomers, "a worker did not come back in time")
        require(all(len(x) > _STEPS_TO_SETTLE for x in newcomers), "a worker came back too late")
        back, joined, settled = (max(x[at] for x in newcomers) for at in (0, 1, _STEPS_TO_SETTLE))
        calm = [
            b - a for a, b, _ in steps if calm_since <= a < b <= kill or settled <= a < b <= end
        ]
        require(calm, "no step was undisturbed")
        usual, calm_since = fmean(calm), settled
        short_handed = (b - a for a, b, size in steps if size < workers and kill < b <= end)
        survivors = (times for times in tries.values() if times[0] < kill and times[-1] > back)
        waits = [b - a for each in survivors for a, b in pairwise(each) if kill < b and a < joined]
        made = progress_between(log, kill, end)
        windfall = sum(max(0.0, usual - each) for each in short_handed)
        longest = max(waits, default=None)
        found.append(
            Period(made.seconds, made.steps, usual, windfall, longest, back - kill, made.redone)
        )
    return found


def _steps(log: Sequence[Begun]) -> list[tuple[float, float, int]]:
    """When each was first begun, when the next was, and the members of the attempt that stood."""
    first: dict[int, float] = {}
    for each in log:
        first.setdefault(each.step, each.time)
    members = {each.step: each.world_size for each in log}
    return [(first[x], first[x + 1], members[x]) for x in sorted(first) if x + 1 in first]
