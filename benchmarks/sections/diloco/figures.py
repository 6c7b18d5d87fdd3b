"""What the log of steps and the link's deliveries show."""

from collections.abc import Sequence
from typing import NamedTuple

from benchmarks.processes import require
from benchmarks.programs.diloco.plan import DELAY, MEMBERS, WINDOW
from benchmarks.slow_link import BYTES_A_SECOND, Delivery
from benchmarks.steps import STEP_SECONDS, Begun

# Anything smaller is a header or a greeting, which may come long after the arrays.
_BULK_BYTES = 1000


class Traffic(NamedTuple):
    """Of one member in one window, as the mean of the members."""

    sent: float
    """To any host, with headers and acknowledgements."""
    seconds: float
    """From the step after which all have their Δ until the last of the average has arrived."""
    use: float
    """TCP's payload to other members, against what the link can carry in that time."""


def computing(log: Sequence[Begun], tasks: Sequence[int], start: float, end: float) -> float:
    """Their share of that time. A step counts for its nominal length, however long it took."""
    begun = (each.time for each in log if each.task in tasks)
    busy = sum(max(0.0, min(end, each + STEP_SECONDS) - max(start, each)) for each in begun)
    return busy / len(tasks) / (end - start)


def window_starts(log: Sequence[Begun], windows: int) -> list[float]:
    """When the first member began each window of a job with no fault, and then the next."""
    require({each.world_size for each in log} == {MEMBERS}, "a step lacked a member")
    require(len({(x.task, x.step) for x in log}) == len(log), "a step was made again")
    return [min(x.time for x in log if x.step >= k * WINDOW) for k in range(windows + 1)]


def link_use(deliveries: Sequence[Delivery], start: float, end: float) -> float:
    between = (x for x in deliveries if start < x.time <= end and max(x.source, x.target) < MEMBERS)
    return sum(each.payload for each in between) / MEMBERS / (end - start) / BYTES_A_SECOND


def traffic(
    log: Sequence[Begun], deliveries: Sequence[Delivery], start: float, end: float
) -> Traffic:
    """Of the window between those moments, at equal pace."""
    sent = [x for x in deliveries if start < x.time <= end and x.source < MEMBERS]
    bulk = [x.time for x in sent if x.target < MEMBERS and x.payload >= _BULK_BYTES]
    require(bulk, "a window had no average")
    last_steps = (x for x in log if start <= x.time < end and x.step % WINDOW == WINDOW - DELAY - 1)
    # A member that is ahead sends early, and those bytes must not come free of time.
    began = min(max(each.time for each in last_steps) + STEP_SECONDS, bulk[0])
    size = sum(each.size for each in sent) / MEMBERS
    return Traffic(size, bulk[-1] - began, link_use(sent, began, bulk[-1]))
