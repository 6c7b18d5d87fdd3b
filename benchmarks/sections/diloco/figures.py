"""What the log of steps and the link's deliveries show."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from benchmarks.processes import require
from benchmarks.programs.diloco.plan import MEMBERS, Plan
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
    payload: float
    """What TCP brought it from other members in that time."""


def computing(
    log: Sequence[Begun], tasks: Sequence[int], start: float, end: float, slowness: int = 1
) -> float:
    """Their share of that time. A step counts for its nominal length, however long it took."""
    begun, length = (x.time for x in log if x.task in tasks), slowness * STEP_SECONDS
    busy = sum(max(0.0, min(end, each + length) - max(start, each)) for each in begun)
    return busy / len(tasks) / (end - start)


def first_begun(log: Sequence[Begun], step: int) -> float:
    """That step or a later one, by any member."""
    return min(each.time for each in log if each.step >= step)


def all_begun(log: Sequence[Begun], step: int) -> float:
    return max(first_begun([x for x in log if x.task == task], step) for task in range(MEMBERS))


def repeated(log: Sequence[Begun], tasks: Sequence[int]) -> int:
    """Steps begun again, by the one of these tasks with the most."""
    times = Counter((each.task, each.step) for each in log)
    return max(sum(n - 1 for (task, _), n in times.items() if task == x) for x in tasks)


def require_no_fault(log: Sequence[Begun]) -> None:
    require({each.world_size for each in log} == {MEMBERS}, "a step lacked a member")
    require(not repeated(log, range(MEMBERS)), "a step was made again")


def bulk(deliveries: Sequence[Delivery], start: float, end: float) -> list[Delivery]:
    """Those that carried arrays between members."""
    between = (x for x in deliveries if start < x.time <= end and max(x.source, x.target) < MEMBERS)
    return [each for each in between if each.payload >= _BULK_BYTES]


def payload(deliveries: Sequence[Delivery]) -> float:
    """For one member."""
    return sum(each.payload for each in deliveries) / MEMBERS


def link_use(carried: float, seconds: float) -> float:
    return carried / seconds / BYTES_A_SECOND


def traffic(
    plan: Plan, log: Sequence[Begun], deliveries: Sequence[Delivery], start: float, end: float
) -> Traffic:
    """At equal pace, from when all have begun a window until all have begun the next."""
    sent = [x for x in deliveries if start < x.time <= end and x.source < MEMBERS]
    require(arrays := bulk(sent, start, end), "a window had no average")
    last = plan.window - plan.delay - 1
    ready = max(x.time for x in log if start <= x.time < end and x.step % plan.window == last)
    # A member that is ahead sends early, and those bytes must not come free of time.
    began = min(ready + STEP_SECONDS, arrays[0].time)
    return Traffic(sum(x.size for x in sent) / MEMBERS, arrays[-1].time - began, payload(arrays))
