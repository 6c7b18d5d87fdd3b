"""Barriers inside a round."""

from coordsvc.core.barriers.base import Ballot, Context, OpenBarrier, check_task_set
from coordsvc.core.barriers.lateness import note_lateness
from coordsvc.core.barriers.pending_outcomes import PendingOutcomes
from coordsvc.core.jobs.client import Client, OpenCall, Refusal
from coordsvc.core.persistence.records import BarrierKey
from coordsvc_proto import limits
from coordsvc_proto.messages import Barrier, Error, OnTimeout
from coordsvc_proto.taskset import TaskSet


class InRoundBarriers:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.open: dict[BarrierKey, _Use] = {}
        self.missed = PendingOutcomes(context.scope, "missed timeout")
        """Without these, a late arrival at a use that timed out would count toward the next."""
        self.waiting = 0

    def arrive(self, call: OpenCall, request: Barrier) -> None:
        client, roster = call.client, self.context.roster
        check_task_set(self.context, client, request.tasks)
        if not client.synced or request.round != roster.round.number:
            raise Refusal(client.unsynced_error())
        everyone = request.tasks is None or request.tasks.bounds == (0, roster.sizes.max_tasks)
        key = (request.name, None if everyone else request.tasks)
        if (error := self.missed.tell(key, client.id)) is not None:
            self.context.ledger.answer([call], error, void_if_lost=True)
            return
        use = self.open.get(key) or _Use(self, key, request)
        use.check_is_new(client)
        use.ballot.cast(client.id, request)
        use.add(call)
        call.ends_round = request if request.begin_loop else None
        if not call.threaded:
            client.wait = call

    def arrive_together(self, calls: list[OpenCall], request: Barrier) -> None:
        """For synced tasks that wait nowhere, and a request for which `is_routine` holds."""
        key = (request.name, None)
        (self.open.get(key) or _Use(self, key, request)).add(*calls)
        ends_round = request if request.begin_loop else None
        for call in calls:
            call.client.wait = call
            call.ends_round = ends_round

    def is_routine(self, request: Barrier) -> bool:
        """It is for all tasks, has nothing to put on the ballot, and cannot be refused."""
        return (
            request.tasks is None
            and request.payload is None
            and not request.votes_no
            and request.round == self.context.roster.round.number
            and not self.missed
        )

    def on_round_start(self) -> None:
        self.missed.clear()
        for use in self.open.values():  # Only threaded calls outlast a round.
            use.count_awaited()

    def on_drop(self, client: Client) -> None:
        if calls := [call for call in client.barrier_waits() if isinstance(call.place, _Use)]:
            self.context.ledger.answer(calls, client.unsynced_error(), void_if_lost=True)
        for use in self.open.values():
            use.on_drop(client.id)

    def on_timeout(self, key: BarrierKey, error: Error) -> None:
        self.missed.add(key, error, error.missing)
        if len(self.missed) > limits.MAX_MISSED_TIMEOUTS:
            limit = f"MAX_MISSED_TIMEOUTS = {limits.MAX_MISSED_TIMEOUTS:,}"
            for task_id in self.missed.forget_oldest():
                self.context.exclude(
                    self.context.roster.clients[task_id],
                    f"it is behind by more timeouts than the limit {limit}",
                )


class _Use(OpenBarrier):
    """Open from its first arrival until nobody waits at it."""

    def __init__(self, barriers: InRoundBarriers, key: BarrierKey, first: Barrier) -> None:
        super().__init__(barriers.context, first.name)
        self.ballot = Ballot(barriers.context)
        self._barriers = barriers
        self._key = key
        self._tasks = key[1]
        self.count_awaited()
        self._policy = first.on_timeout
        self._expired = False
        timeout = float("inf") if first.timeout is None else first.timeout
        self._timer = self.context.scope.after(timeout, self._expire)
        barriers.open[key] = self

    def count_awaited(self) -> None:
        self._awaited = len(self.context.roster.synced)
        if self._tasks is not None:
            self._awaited = len(self.context.roster.synced_among(self._tasks))

    def add(self, *calls: OpenCall) -> None:
        super().add(*calls)
        self._barriers.waiting += len([call for call in calls if not call.threaded])

    def remove(self, call: OpenCall) -> None:
        super().remove(call)
        self._barriers.waiting -= not call.threaded
        self.ballot.withdraw(call.client.id)

    def vacate(self) -> list[OpenCall]:
        calls = super().vacate()
        self._barriers.waiting -= len([call for call in calls if not call.threaded])
        return calls

    def on_empty(self) -> None:
        super().on_empty()
        self._timer.cancel()
        self.ballot.discard()
        del self._barriers.open[self._key]

    def on_drop(self, task_id: int) -> None:
        if self._tasks is None or task_id in self._tasks:
            self._awaited -= 1
            self.touch()

    def settle(self) -> None:
        if not self.waits:
            return
        if len(self.waits) < self._awaited:
            if self._expired:
                self._time_out()
        elif not self.held_by_grace:
            departed = self.context.roster.departed()
            if self._tasks is not None:
                departed &= self._tasks
            released = self.ballot.result(None, departed)
            self.note_release("in_round")
            note_lateness(self.waits.values())
            calls = self.vacate()
            self.context.ledger.answer(calls, released, void_if_lost=True)
            self.context.go_on_to_begin_loop(calls, released)

    def missing(self) -> TaskSet:
        return self.context.roster.synced_among(self._tasks) - self.arrived()

    def _expire(self) -> None:
        self._expired = True
        self.touch()

    def _time_out(self) -> None:
        excludes = self._policy is OnTimeout.EXCLUDE
        if excludes and self.exclude_stragglers(self.missing(), self.waits):
            return
        error = self.timeout_error("raise timeout, or pass on_timeout='exclude'")
        self.context.scope.log("barrier_timeout", error.message, warning=True)
        self.context.ledger.answer(self.waits.values(), error, void_if_lost=True)
        self._barriers.on_timeout(self._key, error)
