"""One job's run, as its clients saw it. All times are on one clock."""

from dataclasses import dataclass, field
from typing import Literal

from coordsvc_client import Release

Kind = Literal["connect", "begin_loop", "barrier", "setup", "side", "drop_out", "write", "other"]

OK = "ok"
OPEN = "open"
CANCELLED = "cancelled"


@dataclass(frozen=True, slots=True)
class RoundView:
    """What every member of a round must see alike."""

    number: int
    step: int
    members: tuple[int, ...]
    joined: tuple[int, ...]
    departed: tuple[int, ...]
    sources: tuple[int, ...]
    preempted: tuple[int, ...]
    rolled_back_from: int | None
    metadata: dict[int, bytes]


@dataclass(slots=True)
class Operation:
    """One call."""

    task: int
    incarnation: int
    kind: Kind
    start: float
    end: float | None = None
    outcome: str = OPEN
    """`OK`, `OPEN`, `CANCELLED`, or the name of an error code."""
    use: tuple[int, str, tuple[int, ...] | None, int] | None = None
    """Of a barrier: the round, the name, the task set, and how many uses came before."""
    ok: bool = True
    payload: bytes | None = None
    excludes: bool = False
    """Its timeout may drop other tasks out."""
    round: RoundView | None = None
    release: Release | None = None

    def __str__(self) -> str:
        what = f"{self.kind} {self.use}" if self.use else self.kind
        return f"task {self.task}.{self.incarnation}'s {what} at {self.start:.3f}"


@dataclass(slots=True)
class History:
    operations: list[Operation] = field(default_factory=list)
    """In the order of their start, within each incarnation."""
    disturbed: set[int] = field(default_factory=set)
    """The tasks that a fault touched, or that left."""
    killed: set[tuple[int, int]] = field(default_factory=set)
    """Task and incarnation: their calls may stay open."""
    job_is_over: bool = False
    """After the faults had stopped, and the job was given time."""
    memory: list[int] = field(default_factory=list)
    """The coordinator's size at comparable moments, in any unit."""
