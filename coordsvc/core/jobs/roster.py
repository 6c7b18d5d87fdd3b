"""Who is in a job, and who is in its round."""

from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import replace

from coordsvc.core.jobs.client import Client
from coordsvc.core.persistence.records import RoundRecord, Sizes
from coordsvc.core.world import Scope
from coordsvc_proto.taskset import NO_TASKS, TaskSet, group_of


class Roster:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self.sizes = Sizes()
        self.clients: dict[int, Client] = {}
        self.synced: dict[int, Client] = {}
        self.in_grace: OrderedDict[int, None] = OrderedDict()
        """A set or a dict would scan past every task that has returned, to find one that hasn't."""
        self.round = RoundRecord()
        self.cold_since = scope.world.now
        self._dropped: list[int] = []
        self._departed = NO_TASKS
        self._admissions: list[int] | None = None
        """The rounds that admitted the synced tasks, in order. None until it is next needed."""
        self._survivors: dict[int, TaskSet] = {}
        """By how many of `_admissions` they cover, so rounds between two share an entry."""

    @property
    def cold(self) -> bool:
        return not self.synced

    def any_in_grace(self, tasks: Mapping[int, object]) -> bool:
        return bool(self.in_grace) and not self.in_grace.keys().isdisjoint(tasks.keys())

    def mates(self, client: Client) -> list[Client]:
        """The other tasks of its group that have ever connected."""
        if client.is_observer:
            return []
        ids = group_of(client.id, self.sizes.group_size)
        return [self.clients[id_] for id_ in ids if id_ != client.id and id_ in self.clients]

    def save(self, client: Client) -> None:
        self._scope.store(("client", client.id), client.record())

    def departed(self) -> TaskSet:
        """The members of this round that have dropped out."""
        if self._dropped:
            self._departed |= TaskSet.of(self._dropped)
            self._dropped.clear()
        return self._departed

    def survivors(self, round_number: int) -> TaskSet:
        """The members of that round that have stayed synced ever since."""
        if self._admissions is None:
            self._admissions = sorted({each.synced_since or 0 for each in self.synced.values()})
            self._survivors = {}
        covered = bisect_right(self._admissions, round_number)
        if covered not in self._survivors:
            ids = [each.id for each in self.synced.values() if each.synced_ever_since(round_number)]
            self._survivors[covered] = TaskSet.of(ids)
        return self._survivors[covered]

    def synced_among(self, tasks: TaskSet | None) -> TaskSet:
        synced = self.round.members - self.departed()
        return synced if tasks is None else synced & tasks

    def admit(self, client: Client, call_id: int, step_to_pass: int) -> None:
        """Takes effect in the round that `start_round` is about to open."""
        client.step_to_pass, client.joining = step_to_pass, None
        client.deserted = False
        client.synced_since = self.round.number + 1
        client.admitting_call = call_id
        self.synced[client.id] = client
        self._admissions = None
        self.save(client)

    def start_round(self, step: int, members: TaskSet) -> None:
        last = self.round
        self._set_round(RoundRecord(last.number + 1, step, max(step, last.highest_step), members))
        self._dropped.clear()
        self._departed = NO_TASKS

    def drop(self, client: Client, because: str) -> None:
        if client.step_to_pass is not None:
            client.advanced |= self.round.step > client.step_to_pass
        client.synced_since = None
        client.unsynced_because = because
        del self.synced[client.id]
        self.save(client)
        self._dropped.append(client.id)
        self._admissions = None
        if self.cold:
            self.cold_since = self._scope.world.now

    def note_done(self, client: Client) -> None:
        # An incarnation that was never admitted knows nothing of how its task's round went.
        was_member = client.admitting_call > 0 and client.id in self.round.members
        if was_member and not self.round.member_done:
            self._set_round(replace(self.round, member_done=True))

    def restore(self, last_round: RoundRecord) -> None:
        self.synced = {client.id: client for client in self.clients.values() if client.synced}
        self.round = last_round
        for client in self.clients.values():
            client.absent_since, client.step_to_pass = self._scope.world.now, last_round.step
        self._departed = last_round.members - TaskSet.of(self.synced)

    def _set_round(self, record: RoundRecord) -> None:
        self.round = record
        self._scope.store(("round",), record)
