"""Decides when a checkpoint is saved and by whom, and follows it on a side barrier.

Every member holds the same state, so one of them writes it. Each says how its own saving stands in
its vote at end_loop, and all draw the same conclusion from that release.
"""

import logging
from collections.abc import Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from time import monotonic, sleep
from typing import TYPE_CHECKING, Any

from coordsvc_client import BarrierTimeout, CoordinationError, InvalidRequest, Release
from coordsvc_client.jax._arguments import or_none
from coordsvc_client.jax._arrays.snapshot import Snapshot
from coordsvc_client.jax._errors import describe
from coordsvc_client.jax._executor import Runtime, resolved_here, spawn

if TYPE_CHECKING:
    from coordsvc_client.jax._checkpoint.storage import Storage

_log = logging.getLogger("coordsvc_client.jax")

_TIME_TO_REPORT = 60.0
_PAUSES_BEFORE_TRIES = (0, 2, 8, 20)

Ballot = Mapping[str, Any]


@dataclass(frozen=True)
class _Write:
    step: int
    saved: Future[None]
    pruned: Future[None]
    deadline: float

    @property
    def time_left(self) -> float:
        return max(0, self.deadline - monotonic())

    @property
    def under_way(self) -> bool:
        failed = self.saved.done() and not self.succeeded
        return not (failed or self.pruned.done()) and self.time_left > 0

    @property
    def succeeded(self) -> bool:
        return self.saved.done() and self.saved.exception() is None


class Saver:
    def __init__(
        self, client: Any, storage: "Storage", every: int, timeout: float, runtime: Runtime
    ) -> None:
        self.failed: set[int] = set()
        """Steps whose checkpoints are known to be incomplete."""
        self.saved_step = 0
        self.handed_over = False
        """This worker is preempted, and one that stays is saving its state."""
        self._client = client
        self._storage = storage
        self._every = every
        self._timeout = timeout
        self._runtime = runtime
        self._write: _Write | None = None
        self._overtaken: list[_Write] = []
        """This worker's earlier writes that were not over when `_write` began."""
        self._own_saves: set[Future[Any]] = set()
        self._followed: dict[object, int] = {}
        self._owed = False
        self._own_failures = self._failures = 0

    def ballot(self, step: int) -> Ballot:
        """For the vote that will leave the members at `step`. In most steps it is empty."""
        write = self._write
        fields = {
            "owed": self._owed,
            "busy": write is not None and write.under_way,
            "has": self._has(step),
            "failures": self._own_failures,
        }
        return {name: value for name, value in fields.items() if value}

    async def after_vote(
        self, rnd: Any, ballots: Mapping[int, Ballot], state: Snapshot, *, last: bool
    ) -> None:
        urgent = last or bool(rnd.preempted)
        owed = any(each.get("owed") for each in ballots.values())
        if not state.step or not (urgent or owed or state.step % self._every == 0):
            return
        if not urgent and any(each.get("busy") for each in ballots.values()):
            self._owed = True  # Queueing this state would let a slow upload fill the memory.
            return
        self._owed = False

        def unfitness(task_id: int) -> tuple[bool, bool, bool, int]:
            said = ballots[task_id]
            return (
                task_id in rnd.preempted,
                "has" not in said,
                "busy" in said,
                said.get("failures", 0),
            )

        writers = sorted(ballots, key=unfitness)
        if not last and writers[0] not in rnd.preempted:
            self._start(rnd, "checkpoint", writers[0], state)
            self.handed_over = self._client.task_id in rnd.preempted
            return
        # No step follows for anyone, so all stay in the round to take over from a failed writer.
        for writer in writers:
            outcome = self._start(rnd, f"checkpoint by {writer}", writer, state)
            if await self._runtime.offload(outcome.result):
                return

    def save_alone(self, state: Snapshot, *, patiently: bool = False) -> str | None:
        """The last resort, for a state that no round has seen saved. Says what went wrong."""
        if state.step <= self.saved_step:
            return None
        kept = ""
        for pause in _PAUSES_BEFORE_TRIES if patiently else (0,):
            sleep(pause)
            write = self._begin_write(state)
            if (problem := self._await_write(write)) is None:
                self.saved_step = state.step
                return None
            if not kept and (folder := self._storage.keep_without_upload(state)):
                kept = f". It is kept in {str(folder)!r}, where a restart will find it"
                _log.warning("the checkpoint of step %d is not uploaded%s", state.step, kept)
            if not write.time_left:
                break
        return f"{problem}{kept}"

    def note_restored(self, step: int) -> None:
        if not self._storage.lacks_upload(step):
            self.saved_step = step

    def drain(self, at_most: float) -> None:
        """Waits for what this worker is writing."""
        deadline = monotonic() + at_most
        wait(list(self._own_saves), or_none(at_most))
        for write in self._writes():
            wait([write.pruned], or_none(min(write.time_left, max(0, deadline - monotonic()))))

    def finish(self) -> None:
        """After the final checkpoint, whose writer has had to spare any save still under way."""
        self.drain(float("inf"))
        if any(write.step < self.saved_step for write in self._writes()):
            prune = partial(self._storage.prune, self.saved_step, self.failed.copy(), ())
            wait([spawn("coordsvc-pruner", prune)], or_none(self._timeout))

    def _writes(self) -> list[_Write]:
        return [] if self._write is None else [*self._overtaken, self._write]

    def _steps_followed(self) -> set[int]:
        return set(self._followed.copy().values())

    def _has(self, step: int) -> bool:
        write = self._write
        return write is not None and write.step == step and (write.under_way or write.succeeded)

    def _start(self, rnd: Any, name: str, writer: int, state: Snapshot) -> Future[bool]:
        step, mine = state.step, writer == self._client.task_id
        write = self._begin_write(state) if mine else None
        outcome = spawn("coordsvc-checkpoint", lambda: self._follow(rnd, name, writer, step, write))
        self._followed[outcome] = step
        outcome.add_done_callback(self._followed.pop)
        if mine:
            self._own_saves.add(outcome)
            outcome.add_done_callback(self._own_saves.discard)
        return outcome

    def _begin_write(self, state: Snapshot) -> _Write:
        step, handover = state.step, [state]

        def prune() -> None:
            if saved.exception() is None:
                self._storage.prune(step, failed, self._steps_followed())

        if self._write is None or not self._has(step):
            failed, followed = self.failed.copy(), self._steps_followed()
            self._overtaken = [x for x in self._writes() if x.under_way or x.step in followed]
            saved = spawn("coordsvc-writer", lambda: self._storage.save(step, handover.pop))
            pruned = spawn("coordsvc-pruner", prune)
            self._write = _Write(step, saved, pruned, monotonic() + self._timeout)
        return self._write

    def _await_write(self, write: _Write) -> str | None:
        """What went wrong, if anything."""
        if not wait([write.saved], or_none(write.time_left)).done:
            problem = f"it took over {self._timeout:g} s"
        elif (error := write.saved.exception()) is not None:
            problem = describe(error)
        else:
            return None
        self._own_failures += 1
        _log.warning("the checkpoint of step %d was not saved: %s", write.step, problem)
        return problem

    def _follow(self, rnd: Any, name: str, writer: int, step: int, write: _Write | None) -> bool:
        """Says whether the checkpoint is complete."""
        if write is not None and self._await_write(write) is None:
            self._note(step, saved=True)
        ok = write is None or write.succeeded
        try:
            # The writer keeps to the timeout itself, unless its whole process is stuck.
            arrival = rnd.side_barrier(
                name, ok=ok, timeout=or_none(self._timeout + _TIME_TO_REPORT)
            )
            release: Release = resolved_here(arrival)
        except BarrierTimeout:
            return False
        except CoordinationError:
            return write is not None and ok  # This worker is out of the round.
        if writer not in release.members:
            self._owed = True
            if release.leader == self._client.task_id:
                _log.warning(
                    "the checkpoint of step %d was not saved: its writer, task %d, has dropped out",
                    *(step, writer),
                )
        saved = writer in release.members and writer not in release.objected
        self._note(step, saved=saved)
        return saved

    def _note(self, step: int, *, saved: bool) -> None:
        if saved:
            self.saved_step = max(step, self.saved_step)
            # The writer has cleared the earlier ones away.
            self.failed -= {each for each in self.failed.copy() if each <= step}
            metrics = {"checkpoint_step": self.saved_step}
        else:
            if step != self.saved_step:
                self.failed.add(step)
            self._failures += 1
            metrics = {"checkpoint_failures": self._failures}
        with suppress(InvalidRequest):  # The program's own metrics may have taken all the room.
            self._client.report(metrics)
