"""All of one job's barriers, and the one pass that settles them after each event."""

from collections.abc import Callable, Iterator

from coordsvc.core.barriers.base import Context, OpenBarrier, describe_groups
from coordsvc.core.barriers.begin_loop import BeginLoopBarrier
from coordsvc.core.barriers.groups import GroupedBeginLoop
from coordsvc.core.barriers.in_round import InRoundBarriers
from coordsvc.core.barriers.quorum import QuorumBarrier
from coordsvc.core.barriers.roll_calls import RollCalls
from coordsvc.core.barriers.setup import SetupBarriers
from coordsvc.core.barriers.side import SideBarriers
from coordsvc.core.barriers.watches import DepartureWatches
from coordsvc.core.jobs.client import Client, OpenCall, Refusal
from coordsvc.core.jobs.ledger import Ledger
from coordsvc.core.jobs.roster import Roster
from coordsvc.core.persistence.records import Presence
from coordsvc.core.world import Scope
from coordsvc.core.xla_requests import RollCall, ThreadedBarrier
from coordsvc_proto.checks import Invalid
from coordsvc_proto.messages import (
    Barrier,
    BeginLoop,
    Error,
    ErrorCode,
    Released,
    Request,
    SetupBarrier,
    SideBarrier,
    WaitDeparture,
)
from coordsvc_proto.taskset import NO_TASKS, TaskSet

BarrierRequest = BeginLoop | Barrier | SetupBarrier | SideBarrier | WaitDeparture


class Barriers:
    def __init__(self, scope: Scope, roster: Roster, ledger: Ledger) -> None:
        self._context = Context(
            scope, roster, ledger, self.drop_out, self.exclude, self._go_on_to_begin_loop
        )
        self.in_round = InRoundBarriers(self._context)
        self.side = SideBarriers(self._context)
        self.setup = SetupBarriers(self._context)
        self.roll_calls = RollCalls(self._context)
        self._departures = DepartureWatches(self._context)
        kind = GroupedBeginLoop if roster.sizes.group_size > 1 else BeginLoopBarrier
        self.begin_loop = kind(self._context)

    def take_routine(self, calls: list[OpenCall], request: Request) -> list[OpenCall]:
        """A short cut for most arrivals of a healthy job. Returns the calls that it has left."""
        routine, others = [], []
        for call in calls:
            client = call.client
            if client.synced_since is None or client.wait is not None or client.notified:
                others.append(call)
            else:
                routine.append(call)
        if routine and isinstance(request, Barrier) and self.in_round.is_routine(request):
            self.in_round.arrive_together(routine, request)
        elif routine and isinstance(request, BeginLoop):
            self.begin_loop.arrive_together(routine, request)
        else:
            return calls
        return others

    def arrive(self, call: OpenCall, request: BarrierRequest) -> None:
        client = call.client
        if client.is_observer:
            raise Invalid("an observer is in no barrier; connect with a task id")
        if payload := getattr(request, "payload", None):
            self._context.scope.account.check_room(len(payload), "this payload")
        if isinstance(request, SideBarrier):
            self.side.arrive(call, request)
        elif isinstance(request, WaitDeparture):
            self._departures.arrive(call, request)
        elif isinstance(request, ThreadedBarrier | RollCall):
            self._arrive_threaded(call, request)
        elif client.wait is not None:
            raise Invalid(
                f"{client} already waits at a barrier; await that call first, "
                "or use a side barrier for background work"
            )
        elif isinstance(request, Barrier):
            self.in_round.arrive(call, request)
        elif isinstance(request, BeginLoop):
            self.begin_loop.arrive(call, request)
        elif client.admitting_call:
            raise Invalid(f"{client} is past its first begin_loop; send a Barrier instead")
        else:
            self.setup.arrive(call, request)

    def drop_out(self, client: Client, because: str) -> None:
        """Its whole group goes with it."""
        if not client.synced:
            return
        self._drop(client, because)
        is_done = client.presence is Presence.DONE
        for mate in self._context.roster.mates(client):
            # A launcher ends a task that is excluded and makes no call. This one may hang in a
            # collective, unless it waits at begin_loop, or is finishing as its mate has.
            if mate.id not in self.begin_loop.waits and not is_done:
                self._mark_excluded(mate)
            self._drop(mate, f"{client} of its group dropped out ({because})", quietly=is_done)

    def _mark_excluded(self, client: Client) -> None:
        client.mark_absent(self._context.scope.world.now)
        client.excluded = True

    def _drop(self, client: Client, because: str, *, quietly: bool = False) -> None:
        synced_since = client.synced_since
        assert synced_since is not None, "a group's tasks are all synced, or none is"
        scope, roster = self._context.scope, self._context.roster
        roster.drop(client, because)
        # Its loss or leaving has had its own line.
        if client.presence is Presence.PRESENT and not quietly:
            text = f"{client} is out of round {roster.round.number}, because {because}"
            scope.log("dropped_out", text, client.id)
        self.in_round.on_drop(client)
        self.begin_loop.on_drop(client)
        self.side.on_drop(client, synced_since)
        if roster.cold:
            self.roll_calls.recount()
        else:
            self.roll_calls.on_change(client)
        self._departures.on_drop(synced_since)

    def exclude(self, client: Client, because: str) -> None:
        """A drop-out that the task did not choose, and may not live to hear of."""
        if client.synced:
            self._mark_excluded(client)
            self.drop_out(client, because)

    def drop_joiners_left_alone(self, last_round: int) -> None:
        """A member is done after that round, but its last call may have started the next.

        If no other member is left, those that were admitted then have nobody to copy from.
        """
        synced = self._context.roster.synced.values()
        if not any(client.synced_ever_since(last_round) for client in synced):
            for joiner in list(synced):
                self.drop_out(joiner, "the round's sources were done before it began")

    def on_grace_end(self, client: Client) -> None:
        for call in client.calls.values():
            if isinstance(call.place, OpenBarrier):
                call.place.touch()

    def settle(self, job_is_complete: Callable[[], bool]) -> None:
        roster, unsettled = self._context.roster, self._context.unsettled
        while unsettled:
            barrier, _ = unsettled.popitem()
            if isinstance(barrier, QuorumBarrier) and job_is_complete():
                continue  # Latecomers must not start a job that is about to finish.
            number = roster.round.number
            barrier.settle()
            if roster.round.number != number:
                self.in_round.on_round_start()
                self.roll_calls.recount()
                self._carry_into_round()
                self.setup.on_round_start()
        self._departures.settle()
        if self._deadlocked():
            self._fail_on_mismatch()
            self.settle(job_is_complete)

    def occupied(self) -> Iterator[OpenBarrier]:
        """Those that somebody waits at."""
        uses = (self.setup.open.values(), self.in_round.open.values(), self.side.open.values())
        for group in ([self.begin_loop], *uses, self.roll_calls.open.values()):
            yield from (barrier for barrier in group if barrier.waits)

    def _go_on_to_begin_loop(self, passed: list[OpenCall], released: Released) -> None:
        """Makes the calls that came along with this barrier's, as if they had just arrived.

        Like any arrival they are not stored, so after a restart their clients send them.
        """
        ledger, now = self._context.ledger, self._context.scope.world.now
        by_request: dict[int, tuple[Barrier, list[OpenCall]]] = {}
        for call in passed:
            if (request := call.ends_round) is not None:
                following = OpenCall(call.client, call.id + 1, now)
                if not ledger.knows(following):
                    by_request.setdefault(id(request), (request, []))[1].append(following)
        for request, calls in by_request.values():
            begin_loop = request.begin_loop_after(released)
            for call in self.take_routine(calls, begin_loop):
                try:
                    self.begin_loop.arrive(call, begin_loop)
                except Refusal as refused:
                    ledger.reply([call], refused.error)

    def _arrive_threaded(self, call: OpenCall, request: ThreadedBarrier | RollCall) -> None:
        self._context.ledger.check_room_to_wait(call.client)
        call.threaded = True
        if isinstance(request, RollCall):
            self.roll_calls.arrive(call, request)
        elif call.client.admitting_call:
            number = self._context.roster.round.number
            in_round = Barrier(number, request.name, request.tasks, timeout=request.timeout)
            self.in_round.arrive(call, in_round)
        else:
            self.setup.arrive(call, request)

    def _carry_into_round(self) -> None:
        """Threads that wait in set-up follow their task, since their peers will arrive there."""
        context = self._context
        for (name, tasks, _), use in list(self.setup.open.items()):
            for call in [each for each in use.waits.values() if each.client.synced]:
                now = context.scope.world.now
                left = None if call.timer is None else max(call.timer.deadline - now, 0.0)
                context.ledger.withdraw(call)
                try:
                    self._arrive_threaded(call, ThreadedBarrier(name, tasks, timeout=left))
                except Invalid as invalid:
                    context.ledger.reply([call], Error(ErrorCode.INVALID_REQUEST, str(invalid)))

    def _deadlocked(self) -> bool:
        # Losing a task that is in its grace period might yet release the others.
        roster, waiting = self._context.roster, self.in_round.waiting
        return (
            waiting > 0
            and waiting + len(self.begin_loop.synced_waits) == len(roster.synced)
            and not roster.any_in_grace(roster.synced)
        )

    def _fail_on_mismatch(self) -> None:
        places = [
            (name, f"{name!r} (for {tasks})" if tasks else repr(name), use.waits)
            for (name, tasks), use in self.in_round.open.items()
        ]
        if self.begin_loop.synced_waits:
            places.append(("begin_loop", "'begin_loop'", self.begin_loop.synced_waits))
        waiting: dict[str, TaskSet] = {}
        for name, _, waits in places:
            waiting[name] = waiting.get(name, NO_TASKS) | TaskSet.of(waits)
        groups = describe_groups([(label, TaskSet.of(waits)) for _, label, waits in places])
        error = Error(
            ErrorCode.BARRIER_MISMATCH,
            f"every synced task waits, and no barrier can release: {groups}; "
            "make every task call the same barriers in the same order",
            waiting=waiting,
        )
        self._context.scope.log("barrier_mismatch", error.message, warning=True)
        calls = [call for _, _, waits in places for call in waits.values()]
        self._context.ledger.answer(calls, error, void_if_lost=True)
