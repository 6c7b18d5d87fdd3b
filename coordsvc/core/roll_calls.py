"""Roll calls: the tasks that are still there agree on who they are."""

from coordsvc.core.client import Client, OpenCall, Refusal
from coordsvc.core.gathering import Ballot, Context, Gathering, check_task_set
from coordsvc.core.local import RollCall
from coordsvc.core.records import Presence
from coordsvc_proto.taskset import TaskSet


class RollCalls:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.open: dict[TaskSet | None, _Use] = {}

    def arrive(self, call: OpenCall, request: RollCall) -> None:
        check_task_set(self.context, call.client, request.tasks)
        if not self.counts(call.client):
            raise Refusal(call.client.unsynced_error())
        use = self.open.get(request.tasks) or _Use(self, request)
        use.check_is_new(call.client)
        use.ballot.cast(call.client.id, request)
        use.add(call)

    def counts(self, client: Client) -> bool:
        """A joiner does not: it waits at begin_loop for the very tasks that are here."""
        if self.context.roster.cold:
            return client.presence is Presence.PRESENT and not client.signed_off
        return client.synced

    def recount(self) -> None:
        """Some task has come or gone."""
        for use in self.open.values():
            use.awaited = None
            use.touch()


class _Use(Gathering):
    def __init__(self, calls: RollCalls, first: RollCall) -> None:
        super().__init__(calls.context, first.name)
        self.ballot = Ballot()
        self.awaited: TaskSet | None = None
        self._calls = calls
        self._tasks = first.tasks
        calls.open[first.tasks] = self

    def remove(self, call: OpenCall) -> None:
        super().remove(call)
        self.ballot.withdraw(call.client.id)
        if not self.waits:
            del self._calls.open[self._tasks]

    def settle(self) -> None:
        if self.awaited is None:
            for call in [each for each in self.waits.values() if not self._counts(each.client)]:
                self.context.ledger.reply([call], call.client.unsynced_error())
            self.awaited = self._counted()
        if self.waits and len(self.waits) == len(self.awaited) and not self.held_by_grace:
            self.context.ledger.answer(self.waits.values(), self.ballot.result(self.awaited))

    def missing(self) -> TaskSet:
        return self._counted() - self.arrived()

    def _counted(self) -> TaskSet:
        return TaskSet.of(id_ for id_, c in self.context.roster.clients.items() if self._counts(c))

    def _counts(self, client: Client) -> bool:
        in_set = not client.is_observer if self._tasks is None else client.id in self._tasks
        return in_set and self._calls.counts(client)
