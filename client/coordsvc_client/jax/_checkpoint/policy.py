"""Decides when a checkpoint is saved, and by whom. It does no I/O.

Every member holds the same state, so one of them writes it. Each says in its vote how its own
saving stands, and all draw the same conclusion from that release.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from coordsvc_client import Release

Unusable = Literal["unfinished", "doubtful"]
"""Why a checkpoint was passed over. A doubtful one may be good after all, or be mended."""


@dataclass(frozen=True)
class SaveStatus:
    owed: bool = False
    """A save was put off, or its writer dropped out."""
    busy: bool = False
    has: bool = False
    """It has saved, or is saving, the very step that the vote leads to."""
    failures: int = 0


@dataclass(frozen=True)
class Plan:
    writers: Sequence[int]
    """The fittest first."""
    all_wait: bool
    """No step follows for anyone, so all stay in the round to take over from a failed writer."""


class SavePolicy:
    def __init__(self, every: int, stride: int = 1) -> None:
        """A round makes `stride` steps."""
        self.saved_step = 0
        self.failed: frozenset[int] = frozenset()
        """Steps whose checkpoints are known to be incomplete."""
        self.owed = False
        self._every, self._stride = every, stride

    def plan(
        self,
        step: int,
        members: Sequence[int],
        statuses: Mapping[int, SaveStatus],
        preempted: Collection[int],
        *,
        last: bool,
    ) -> Plan | None:
        """After the vote that has left the members at `step`."""
        urgent = last or bool(preempted)
        owed = any(each.owed for each in statuses.values())
        if not step or not (urgent or owed or step % self._every < self._stride):
            return None
        # Queueing this state behind a slow upload would fill the memory.
        self.owed = not urgent and any(each.busy for each in statuses.values())
        if self.owed:
            return None

        def unfitness(task_id: int) -> tuple[bool, bool, bool, int]:
            status = statuses.get(task_id, SaveStatus())
            return task_id in preempted, not status.has, status.busy, status.failures

        writers = sorted(members, key=unfitness)
        return Plan(writers, all_wait=last or writers[0] in preempted)

    def on_release(self, step: int, writer: int, release: Release) -> bool:
        """Of the side barrier that follows a save. Says whether the checkpoint is complete."""
        if writer not in release.members:
            self.owed = True
        if saved := writer in release.members and writer not in release.objected:
            self.on_saved(step)
        elif step != self.saved_step:
            self.failed |= {step}
        return saved

    def on_saved(self, step: int) -> None:
        self.saved_step = max(step, self.saved_step)
        # The writer clears the earlier ones away.
        self.failed = frozenset(each for each in self.failed if each > step)
