"""The metrics that clients report. They are only for display, so they are never stored."""

import math
from collections import deque
from collections.abc import Collection, Iterable

from coordsvc.core.memory import ENTRY_BYTES, VALUE_BYTES
from coordsvc_proto import limits
from coordsvc_proto.status import JOINING_PREFIX, ROLE_PREFIX, MetricSummary, Sample

_NOT_METRICS = (ROLE_PREFIX, JOINING_PREFIX)


class Reports:
    """One task's latest values and recent history, across its incarnations."""

    __slots__ = ("_history_values", "history", "latest", "role", "size", "step")

    def __init__(self) -> None:
        self.step: int | None = None
        self.role: str | None = None
        self.latest: dict[str, float] = {}
        self.history: deque[Sample] = deque()
        self._history_values = 0
        self.size = 0
        """Roughly its memory, in bytes."""

    def add(self, sample: Sample, history_share: int) -> None:
        if roles := [each for each in sample.metrics if each.startswith(ROLE_PREFIX)]:
            self.role = roles[-1].removeprefix(ROLE_PREFIX)
        metrics = {x: y for x, y in sample.metrics.items() if not x.startswith(_NOT_METRICS)}
        if len(metrics) < len(sample.metrics):
            if not metrics and sample.step is None:
                return
            sample = Sample(sample.step, metrics)
        if sample.step is not None:
            self.step = sample.step
        for name, value in sample.metrics.items():
            if self.latest.pop(name, None) is None:
                self.size += _names_size([name])
            self.latest[name] = value
        while len(self.latest) > limits.MAX_METRICS:  # Names from earlier incarnations go first.
            del self.latest[oldest := next(iter(self.latest))]
            self.size -= _names_size([oldest])
        self.history.append(sample)
        self._history_values += _weight(sample)
        self.size += size_of(sample)
        while (
            len(self.history) > limits.MAX_HISTORY_REPORTS or self._history_values > history_share
        ):
            self._history_values -= _weight(dropped := self.history.popleft())
            self.size -= size_of(dropped)


def joining_in(sample: Sample) -> tuple[str, int] | None:
    """The stage and the step, if it gives them."""
    for name, step in reversed(sample.metrics.items()):
        if name.startswith(JOINING_PREFIX) and 0 <= step <= limits.MAX_STEP:
            return name.removeprefix(JOINING_PREFIX), int(step)
    return None


def size_of(sample: Sample) -> int:
    return ENTRY_BYTES + _names_size(sample.metrics)


def _names_size(names: Collection[str]) -> int:
    return VALUE_BYTES * len(names) + sum(map(len, names))


def _weight(sample: Sample) -> int:
    return max(len(sample.metrics), 1)


def summarize(reports: Iterable[Reports]) -> dict[str, MetricSummary]:
    by_name: dict[str, list[float]] = {}
    for report in reports:
        for name, value in report.latest.items():
            by_name.setdefault(name, []).append(value)
    return {name: _summary(values) for name, values in sorted(by_name.items())}


def _summary(values: list[float]) -> MetricSummary:
    if any(map(math.isnan, values)):  # min() and max() would hide it or not, by its position.
        return MetricSummary(math.nan, math.nan, math.nan, len(values))
    return MetricSummary(sum(values) / len(values), min(values), max(values), len(values))
