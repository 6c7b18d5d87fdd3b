"""What the four kinds of barrier have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from coordsvc.core.effects import BarrierKind, Passage
from coordsvc.core.jobs.client import Client, OpenCall, refusal
from coordsvc.core.jobs.ledger import Ledger
from coordsvc.core.jobs.roster import Roster
from coordsvc.core.timers import Timer
from coordsvc.core.timing import REMINDER_INTERVAL
from coordsvc.core.world import Scope
from coordsvc_proto import checks
from coordsvc_proto.messages import Barrier, Error, ErrorCode, Released, SetupBarrier, SideBarrier
from coordsvc_proto.taskset import NO_TASKS, TaskSet

Vote = Barrier | SetupBarrier | SideBarrier


@dataclass(slots=True)
class Context:
    """The parts of a job that its barriers work with."""

    scope: Scope
    roster: Roster
    ledger: Ledger
    drop_out: Callable[[Client, str], None]
    exclude: Callable[[Client, str], None]
    go_on_to_begin_loop: Callable[[list[OpenCall], Released], None]
    unsettled: dict["OpenBarrier", None] = field(default_factory=dict)
    """Barriers to look at again before the event ends. No others are, to keep arrivals O(1)."""


class OpenBarrier(ABC):
    """One use of a barrier. It decides nothing on arrival; every outcome comes from `settle`."""

    def __init__(self, context: Context, name: str) -> None:
        self.context = context
        self.name = name
        self.waits: dict[int, OpenCall] = {}
        self.counted = self.waits
        """Those that a release would answer: all, but for incomplete groups at begin_loop."""
        self.overdue: dict[int, OpenCall] = {}
        """Calls whose own timeout has passed. They fail, unless only a grace holds them."""
        self._reminder: Timer | None = None
        self._last_timeout: tuple[Error, float] | None = None
        """The error of the last overdue calls and when it was made, while it still holds."""

    @abstractmethod
    def settle(self) -> None: ...

    @abstractmethod
    def missing(self) -> TaskSet:
        """Whom it lacks."""

    def touch(self) -> None:
        self._last_timeout = None
        self.context.unsettled[self] = None

    def check_is_new(self, client: Client) -> None:
        if client.id in self.waits:
            raise checks.Invalid(f"{client} already waits at {self.name!r}; let that call end")

    def add(self, *calls: OpenCall) -> None:
        waits, park = self.waits, self.context.ledger.park
        if not waits:
            self._remind_later()
        for call in calls:
            park(call, self)
            waits[call.client.id] = call
            # A task that tries again after its timeout is already listed as arrived.
            if self._last_timeout and call.client.id not in self._last_timeout[0].arrived:
                self._last_timeout = None
        self.context.unsettled[self] = None

    def remove(self, call: OpenCall) -> None:
        del self.waits[call.client.id]
        self.overdue.pop(call.client.id, None)
        if not self.waits:
            self.on_empty()
        self.touch()

    def vacate(self) -> list[OpenCall]:
        """Does what `remove` would for every call, in one go. The caller must answer them."""
        calls = list(self.waits.values())
        for call in calls:
            call.place = None
        self.waits.clear()
        self.overdue.clear()
        self._last_timeout = None
        self.on_empty()
        return calls

    def on_empty(self) -> None:
        """Its last call has gone."""
        if self._reminder is not None:
            self._reminder.cancel()

    def limit(self, call: OpenCall, timeout: float | None) -> None:
        def expire() -> None:
            self.overdue[call.client.id] = call
            self.context.unsettled[self] = None

        self.context.ledger.limit(call, timeout, expire)

    @property
    def held_by_grace(self) -> bool:
        return self.context.roster.any_in_grace(self.counted)

    @property
    def longest_wait(self) -> float:
        return self._first_wait(self.waits)

    def note_release(self, kind: BarrierKind, rejoined: int = 0) -> None:
        passage = Passage(kind, self._first_wait(self.counted), rejoined)
        self.context.scope.world.effects.passages.append(passage)

    def arrived(self) -> TaskSet:
        return TaskSet.of(self.waits)

    def explain(self) -> str:
        """One line on whom it is waiting for, and why."""
        if cause := self.cause():
            return f"{self.name!r} has {self.arrived()} and waits for {cause}"
        if away := TaskSet.of(self.counted.keys() & self.context.roster.in_grace.keys()):
            return f"{self.name!r} has {self.arrived()} and waits for {away} to reconnect"
        return f"{self.name!r} has {self.arrived()} and is about to release"

    def cause(self) -> str | None:
        """What it lacks, grace periods aside."""
        return str(missing) if (missing := self.missing()) else None

    def timeout_error(self, remedy: str) -> Error:
        return Error(
            ErrorCode.BARRIER_TIMEOUT,
            f"timed out: {self.explain()}; {remedy}",
            missing=self.missing(),
            arrived=self.arrived(),
        )

    def fail_overdue(self, calls: list[OpenCall], remedy: str) -> None:
        """Calls that waited together time out one by one, and share the first one's error.

        Making each its own would cost O(N^2), and blame the tasks that had just timed out.
        """
        if not calls:
            return
        last = self._last_timeout
        if last is None or any(call.arrived > last[1] for call in calls):
            last = (self.timeout_error(remedy), self.context.scope.world.now)
        self.context.ledger.answer(calls, last[0])
        self._last_timeout = last if self.waits else None

    def exclude_stragglers(self, missing: TaskSet, arrived: Iterable[int]) -> bool:
        """Drops out the missing tasks, unless their groups are the majority."""
        roster = self.context.roster
        size = roster.sizes.group_size
        late = {task_id // size for task_id in missing}
        if len({task_id // size for task_id in arrived} - late) < len(late):
            return False
        for task_id in missing:
            self.context.exclude(roster.clients[task_id], f"it missed the timeout of {self.name!r}")
        return True

    def _first_wait(self, calls: dict[int, OpenCall]) -> float:
        first = next(iter(calls.values()), None)
        return 0.0 if first is None else self.context.scope.world.now - first.arrived

    def _remind_later(self) -> None:
        self._reminder = self.context.scope.after(REMINDER_INTERVAL, self._remind)

    def _remind(self) -> None:
        # It can fall due at the same moment as the join timeout that ends the wait.
        if self.cause() or self.held_by_grace:
            text = f"after {self.longest_wait:.0f} s, {self.explain()}"
            self.context.scope.log("long_wait", text, warning=True)
        self._remind_later()


class Ballot:
    """The votes and payloads of one use of a barrier."""

    def __init__(self, context: Context) -> None:
        self._account = context.scope.account
        self._objected: set[int] = set()
        self._payloads: dict[int, bytes] = {}
        self.payload_bytes = 0

    def cast(self, task_id: int, vote: Vote) -> None:
        if vote.payload is not None:
            checks.within(
                "MAX_GATHERED_BYTES",
                self.payload_bytes + len(vote.payload),
                f"the total in bytes of the payloads at {vote.name!r}",
                "put the data in shared storage and pass its name",
            )
            self._account.add(len(vote.payload))
            self._payloads[task_id] = vote.payload
            self.payload_bytes += len(vote.payload)
        if vote.votes_no:
            self._objected.add(task_id)

    def withdraw(self, task_id: int) -> None:
        self._objected.discard(task_id)
        self.payload_bytes -= (size := len(self._payloads.pop(task_id, b"")))
        self._account.add(-size)

    def discard(self) -> None:
        self._account.add(-self.payload_bytes)
        self._payloads, self.payload_bytes = {}, 0

    def result(self, members: TaskSet | None, departed: TaskSet = NO_TASKS) -> Released:
        return Released(members, departed, TaskSet.of(self._objected), dict(self._payloads))


def check_task_set(context: Context, client: Client, tasks: TaskSet | None) -> None:
    if tasks is None:
        return
    max_tasks = context.roster.sizes.max_tasks
    if tasks.bounds[-1] > max_tasks:
        raise refusal(
            ErrorCode.INVALID_REQUEST,
            f"tasks names task {tasks.bounds[-1] - 1}, but the job's max_tasks is {max_tasks}; "
            "use ids below it",
        )
    if client.id not in tasks:
        raise refusal(
            ErrorCode.INVALID_REQUEST,
            f"{client} is not in this barrier's set ({tasks}); add it, or skip the call",
        )


def describe_groups(groups: list[tuple[str, TaskSet]]) -> str:
    """Says where the first few groups of tasks are."""
    text = ", ".join(f"{tasks} at {label}" for label, tasks in groups[:8])
    return text if len(groups) <= 8 else f"{text}, and {len(groups) - 8} more groups"
