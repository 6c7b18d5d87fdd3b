"""What `client.status()` and `coordsvc status` show."""

from dataclasses import dataclass, field

from coordsvc_proto import checks

ROLE_PREFIX = "coordsvc.role/"
"""A metric with such a name is none: the rest of its name is the task's role."""
JOINING_PREFIX = "coordsvc.joining/"
"""Nor is this. The rest names a stage of joining, and the value is the step that the task holds."""


@dataclass(frozen=True, slots=True)
class Sample:
    """One call of `client.report`."""

    step: int | None
    metrics: dict[str, float]

    def __post_init__(self) -> None:
        checks.count(self.step, "step", "MAX_STEP")
        checks.within("MAX_METRICS", len(self.metrics), "the number of metrics", "report fewer")
        for name in self.metrics:
            checks.name(name, "a metric's name")


@dataclass(frozen=True, slots=True)
class MetricSummary:
    """One metric over the latest value of each task. One NaN makes all three figures NaN."""

    mean: float
    min: float
    max: float
    count: int


@dataclass(frozen=True, slots=True)
class TaskStatus:
    """One task or observer."""

    state: str
    """One of synced, unsynced, observing, lost, done, left and failed."""
    incarnation: int
    reconnecting: bool
    has_preemption_notice: bool
    waiting_at: str | None
    waiting_seconds: float | None
    last_error: str | None
    step: int | None
    """The last step given with a report."""
    metrics: dict[str, float]
    history: tuple[Sample, ...]
    holding_up: str | None = None
    """The barrier that has waited longest for it, unless it is at one itself."""
    lateness_seconds: float | None = None
    """A moving average of how far it is behind the first arrival, over a round's barriers."""
    role: str | None = None
    """What it has last reported as its role, such as server or worker."""
    joining: str | None = None
    """While it joins in the background: copying, or catching up."""
    steps_behind: int | None = None
    """Meanwhile, how far the job is ahead of the state that it holds or copies."""


@dataclass(frozen=True, slots=True)
class JobStatus:
    """A job at one moment."""

    name: str
    state: str
    """One of cold, running, finished and failed."""
    reason: str
    """Why it failed."""
    num_tasks: int
    min_tasks: int
    max_tasks: int
    round: int
    step: int | None
    synced: int
    """How many tasks are synced."""
    tasks: dict[int, TaskStatus] = field(default_factory=dict)
    """Every task that has ever connected."""
    observers: tuple[TaskStatus, ...] = ()
    waits: tuple[str, ...] = ()
    """A line for each barrier, saying whom it waits for."""
    metrics: dict[str, MetricSummary] = field(default_factory=dict)
    group_size: int = 1
    """Task `id` is in group `id // group_size`."""
