"""One job's run: what its clients saw, and what was done to them. All times are on one clock."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from coordsvc_client import Release
from coordsvc_proto.taskset import TaskSet

Kind = Literal[
    "connect",
    "begin_loop",
    "barrier",
    "setup",
    "side",
    "drop_out",
    "write",
    "other",
    "leave",
    "disconnect",
    "exit",
]
BARRIERS: tuple[Kind, ...] = ("begin_loop", "barrier", "setup", "side")

OK = "ok"
OPEN = "open"
CANCELLED = "cancelled"
ENDED = "ended"
"""Of a wait for peers, which asks nothing of the coordinator and so neither succeeds nor fails."""
PEER_WAIT = "PeerWait "
"""Begins the name of such a wait. Its kind is "other"."""
UNCERTAIN = "uncertain"
"""A `rnd.end` whose task was lost before it heard. It may have passed, into the next round."""
NO_DATA_LINKS = "the workers opened no data link"
"""Why a fault did not fire."""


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
    """One call, or the moment at which a client's connection or life was seen to have ended."""

    task: int
    incarnation: int
    kind: Kind
    start: float
    end: float | None = None
    outcome: str = OPEN
    """`OK`, `OPEN`, `CANCELLED`, `ENDED`, `UNCERTAIN`, or the name of an error code."""
    name: str = ""
    """The barrier, the kind of request with its key, or the reason for leaving."""
    error: str = ""
    step: int | None = None
    """Of a barrier: its round's step, or the one that `begin_loop` is about to start."""
    use: tuple[int, str, tuple[int, ...] | None, int] | None = None
    """Of a barrier: the round, the name, the task set, and how many uses came before."""
    ok: bool = True
    payload: bytes | None = None
    excludes_at: float | None = None
    """When its timeout may drop other tasks out."""
    round: RoundView | None = None
    release: Release | None = None
    ahead: bool = False
    """A begin_loop that was sent with the barrier before it, and so has the same start."""
    awaited: float | None = None
    """When the program began to wait for such a call."""

    @property
    def waits_from(self) -> float | None:
        """None if the program never waited for it."""
        return self.awaited if self.ahead else self.start

    @property
    def ended(self) -> float:
        return math.inf if self.end is None else self.end

    @property
    def departures(self) -> tuple[int, tuple[int, ...]]:
        """A round, and those of its members that this call's answer was without."""
        if self.round is not None:
            return self.round.number - 1, self.round.departed
        if self.release is not None and self.use is not None:
            return self.use[0], self.release.departed
        return 0, ()

    @property
    def peer_wait(self) -> str | None:
        """What it waited for, such as "sum", if it is a wait for other workers."""
        is_one = self.kind == "other" and self.name.startswith(PEER_WAIT)
        return self.name.removeprefix(PEER_WAIT) if is_one else None

    @property
    def left_as_done(self) -> bool:
        return (self.kind, self.name, self.outcome) == ("leave", "done", OK)

    def __str__(self) -> str:
        what = self.kind if self.name in ("", self.kind) else f"{self.kind} {self.name!r}"
        where = f" in round {self.use[0]}" if self.use and self.use[0] else ""
        return f"task {self.task}.{self.incarnation}'s {what}{where} at {self.start:.3f}"


@dataclass(slots=True)
class Fault:
    kind: str
    tasks: tuple[int, ...]
    """Those that it struck. Empty if it was aimed at the coordinator, or found no target."""
    start: float
    end: float | None = None
    fired: bool = False
    """Its effect was seen: a process died or stopped, or traffic was cut or held."""
    detail: str = ""

    def __str__(self) -> str:
        whom = f" {TaskSet.of(self.tasks)}" if self.tasks else ""
        return f"{self.kind}{whom}: {self.detail}" if self.detail else f"{self.kind}{whom}"


@dataclass(frozen=True, slots=True)
class Event:
    """A line of the coordinator's log, or a worker's exit."""

    time: float
    event: str
    message: str
    task: int | None = None


@dataclass(slots=True)
class History:
    title: str = ""
    """The command that repeats the run, or the test's name."""
    num_tasks: int = 0
    job_state: str = ""
    """When the watching stopped."""
    job_reason: str = ""
    must_finish: bool = False
    calm_since: float | None = None
    """When the faults stopped. None if the job was given no time after that."""
    stopped_at: float | None = None
    """When the watching stopped, and what was left was killed."""
    memory: list[int] = field(default_factory=list)
    """One coordinator process's size from time to time, in any unit."""
    memory_allowance: int = 0
    """How much it may grow by what the job stores in it."""
    operations: list[Operation] = field(default_factory=list)
    """In the order of their start, within each incarnation."""
    faults: list[Fault] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    group_size: int = 1

    @property
    def has_parameter_servers(self) -> bool:
        """It is a run of `train_ps`, which alone uses that barrier."""
        return any(each.name == "compare_copies" for each in self.operations)

    @property
    def has_windows(self) -> bool:
        """It is a run of `train_diloco`, in which some member has come to a window's end."""
        return any(each.peer_wait == "window's average" for each in self.operations)

    def fired_faults(self) -> list[Fault]:
        """In the order of their start. In `faults`, one that waited for a link comes earlier."""
        return sorted((each for each in self.faults if each.fired), key=lambda each: each.start)

    def rounds(self) -> dict[int, RoundView]:
        return {each.round.number: each.round for each in self.operations if each.round}

    def round_starts(self) -> list[tuple[float, RoundView]]:
        """In order, each with the time at which its first member heard of it."""
        heard: dict[int, float] = {}
        for each in self.operations:
            if each.round is not None:
                heard[each.round.number] = min(each.ended, heard.get(each.round.number, math.inf))
        return [(heard[number], view) for number, view in sorted(self.rounds().items())]


def by_task(operations: Iterable[Operation]) -> defaultdict[int, list[Operation]]:
    """Each task's, in the order of their start."""
    found = defaultdict(list)
    for each in sorted(operations, key=lambda each: each.start):
        found[each.task].append(each)
    return found
