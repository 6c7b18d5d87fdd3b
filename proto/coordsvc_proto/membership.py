"""Who is in a round and who passed a barrier, worked out from the coordinator's answers."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType

from coordsvc_proto import messages as m
from coordsvc_proto.taskset import TaskSet, group_of
from coordsvc_proto.value import value


@dataclass(frozen=True, slots=True, kw_only=True)
class Release:
    """The outcome of a barrier: the same for every task that passes it."""

    members: tuple[int, ...]
    """The tasks that arrived, sorted."""
    departed: tuple[int, ...]
    """The round's members in the barrier's set that are not here."""
    objected: tuple[int, ...]
    """The members that passed `ok=False`."""
    payloads: dict[int, bytes]
    """Of the members that gave one, in the order of their ids."""
    replayed: bool
    """This set-up barrier had released before this task came to it."""

    @property
    def leader(self) -> int:
        """The lowest member."""
        return self.members[0]

    @property
    def ok(self) -> bool:
        """Nobody departed or objected."""
        return not self.departed and not self.objected


def make_release(released: m.Released, members: tuple[int, ...], departed: TaskSet) -> Release:
    return Release(
        members=members,
        departed=tuple(departed) if departed.bounds else (),
        objected=tuple(released.objected) if released.objected.bounds else (),
        payloads=dict(sorted(released.payloads.items())),
        replayed=released.replayed,
    )


@value
class Membership:
    """Shared by consecutive rounds for as long as it stays the same, so a round costs O(1)."""

    tasks: TaskSet
    ids: tuple[int, ...]
    rank: int
    metadata: Mapping[int, bytes]

    @staticmethod
    def of(news: m.RoundStarted, last: "Membership | None", task_id: int | None) -> "Membership":
        known: Mapping[int, bytes] = {}
        if news.members is not None:
            tasks = news.members
        else:
            assert last is not None, "only a member of the last round is sent the changes alone"
            if not news.joined and not news.departed:
                return last
            tasks, known = (last.tasks - news.departed) | news.joined, last.metadata
        ids = tuple(tasks)
        metadata = {id_: known.get(id_, b"") for id_ in ids}
        metadata |= dict.fromkeys(news.joined, b"") | news.metadata
        return Membership(tasks, ids, ids.index(task_id), MappingProxyType(metadata))

    def sources(self, news: m.RoundStarted, group_size: int) -> TaskSet:
        if news.sole_source is not None:
            return TaskSet.of(group_of(news.sole_source, group_size))
        return self.tasks - news.joined

    def release(self, released: m.Released, tasks: TaskSet | None) -> Release:
        if tasks is None and not released.departed:
            return make_release(released, self.ids, released.departed)
        in_set = self.tasks if tasks is None else self.tasks & tasks
        return make_release(released, tuple(in_set - released.departed), released.departed)
