"""When a cold job may start, at begin_loop or at a set-up barrier."""

from coordsvc.core.barriers.base import Context, OpenBarrier
from coordsvc.core.jobs.client import OpenCall
from coordsvc.core.timers import Timer
from coordsvc_proto.taskset import TaskSet


class QuorumBarrier(OpenBarrier):
    """Waits for a whole set, dead or alive, and for less once the join timeout has passed."""

    def __init__(self, context: Context, name: str, tasks: TaskSet | None) -> None:
        super().__init__(context, name)
        sizes = context.roster.sizes
        self._expected = tasks or TaskSet.below(sizes.num_tasks)
        self._enough = 1 if tasks else sizes.min_tasks
        self._absent = len(self._expected)
        self._join_timer: Timer | None = None

    def add(self, *calls: OpenCall) -> None:
        super().add(*calls)
        self._absent -= self._expected.count([call.client.id for call in calls])

    def remove(self, call: OpenCall) -> None:
        super().remove(call)
        self._absent += call.client.id in self._expected

    def vacate(self) -> list[OpenCall]:
        self._absent = len(self._expected)
        return super().vacate()

    def on_empty(self) -> None:
        super().on_empty()
        if self._join_timer is not None:
            self._join_timer.cancel()

    def has_quorum(self) -> bool:
        """Also arranges to be settled again when only the join timeout is lacking."""
        if not self._absent:
            return True
        if not self.context.roster.round.number or len(self.counted) < self._enough:
            return False
        deadline = self._join_deadline()
        if deadline <= self.context.scope.world.now:
            return True
        # The deadline only ever moves later, so a timer that is already set is early enough.
        if self._join_timer is None or not self._join_timer.pending:
            self._join_timer = self.context.scope.at(deadline, self.touch)
        return False

    def missing(self) -> TaskSet:
        return self._expected - self.arrived()

    def cause(self) -> str | None:
        if not self._absent:
            return None
        if not self.context.roster.round.number:
            return f"{self.missing()}, without which the job cannot start"
        if len(self.counted) < self._enough:
            return f"{self.missing()}, or enough of them for min_tasks = {self._enough}"
        left = self._join_deadline() - self.context.scope.world.now
        return f"{self.missing()}, for {left:.0f} s more" if left > 0 else None

    def _join_deadline(self) -> float:
        # Counted from going cold too, or a joiner that has sat through a long step would start
        # alone the moment that the last synced task blinks out.
        join_timeout = self.context.scope.world.timing.join_timeout
        return max(self._counted_since(), self.context.roster.cold_since) + join_timeout

    def _counted_since(self) -> float:
        return next(iter(self.waits.values())).arrived
