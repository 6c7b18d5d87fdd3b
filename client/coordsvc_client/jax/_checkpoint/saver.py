"""Carries out the policy: has the chosen member write, and follows it on a side barrier."""

import logging
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar

from coordsvc_client import BarrierTimeout, Client, CoordinationError, InvalidRequest, Round
from coordsvc_client.jax._arguments import or_none
from coordsvc_client.jax._arrays.snapshot import Snapshot
from coordsvc_client.jax._checkpoint.policy import SavePolicy, SaveStatus
from coordsvc_client.jax._checkpoint.resume import Resumer
from coordsvc_client.jax._checkpoint.store.storage import Storage
from coordsvc_client.jax._checkpoint.writer import Write, Writer
from coordsvc_client.jax._errors import CheckpointError
from coordsvc_client.jax._executor import Executor

_log = logging.getLogger("coordsvc_client.jax")
_Status = TypeVar("_Status", bound=SaveStatus)

_TIME_TO_REPORT = 60.0
_POLL_INTERVAL = 2.0
_PAUSES_BEFORE_TRIES = (0, 2, 8, 20)


class Saver:
    def __init__(
        self,
        client: Client,
        storage: Storage,
        every: int,
        timeout: float,
        executor: Executor,
        stride: int = 1,
    ) -> None:
        self.handed_over = False
        """This worker is preempted, and one that stays is saving its state."""
        self._client = client
        self._storage = storage
        self._timeout = timeout
        self._executor = executor
        self._policy = SavePolicy(every, stride)
        self.resumer = Resumer(storage, self._policy, executor)
        self._followed: dict[Future[bool], tuple[int, bool]] = {}
        """The step of each save that is being followed, and whether this worker writes it."""
        self._writer = Writer(storage, timeout, executor, partial(_steps_of, self._followed))
        self._failures = 0

    @property
    def saved_step(self) -> int:
        return self._policy.saved_step

    def note_saved(self, step: int) -> None:
        self._policy.on_saved(step)

    async def check_shared(self) -> None:
        """All of a group's processes call it together."""
        is_new = not (await self._client.status(brief=True)).round
        await self._executor.offload(partial(self._storage.check_shared, is_new))

    async def prepare(self, first: Snapshot) -> None:
        await self.resumer.begin_at(first)
        trial, deadline = None, self._executor.now() + self._timeout + _TIME_TO_REPORT
        # A job that is running, or starts meanwhile, has shown that its storage works.
        while (await self._client.status(brief=True)).state == "cold":
            trial = trial or self._executor.detach("coordsvc-trial", self._storage.try_out)
            if await self._executor.wait(trial, _POLL_INTERVAL):
                if (problem := trial.result()) is not None:
                    raise CheckpointError(problem)
                return
            if self._executor.now() > deadline:
                raise CheckpointError(
                    "a tiny save and restore has outlasted the checkpoints' timeout; "
                    "check that their directory can be reached"
                )

    def add_status(self, ballot: _Status, step: int) -> _Status:
        """For the vote that will leave the members at `step`. In most steps it adds nothing."""
        writer, owed = self._writer, self._policy.owed
        busy, has, failures = writer.busy, writer.has(step), writer.failures
        if not (owed or busy or has or failures):
            return ballot
        return replace(ballot, owed=owed, busy=busy, has=has, failures=failures)

    async def after_vote(
        self,
        rnd: Round,
        members: Sequence[int],
        statuses: Mapping[int, SaveStatus],
        state: Snapshot,
        *,
        last: bool,
    ) -> None:
        plan = self._policy.plan(state.step, members, statuses, rnd.preempted, last=last)
        if plan is None:
            return
        if not plan.all_wait:
            self._start(rnd, "checkpoint", plan.writers[0], state)
            self.handed_over = self._client.task_id in rnd.preempted
            return
        for writer in plan.writers:
            outcome = self._start(rnd, f"checkpoint by {writer}", writer, state)
            await self._executor.wait(outcome)
            if outcome.result():
                return

    async def save_alone(self, state: Snapshot, *, patiently: bool = False) -> str | None:
        """The last resort, for a state that no round has seen saved. Says what went wrong."""
        if state.step <= self._policy.saved_step:
            return None
        kept = ""
        for pause in _PAUSES_BEFORE_TRIES if patiently else (0,):
            await self._executor.sleep(pause)
            write = self._writer.begin(state, self._policy.failed)
            if (problem := await self._writer.problem_with(write)) is None:
                self._policy.on_saved(state.step)
                return None
            kept = kept or await self._keep_without_upload(state)
            if not self._writer.time_left(write):
                break
        return f"{problem}{kept}"

    async def drain(self, at_most: float = float("inf")) -> None:
        """Waits for what this worker is writing."""
        deadline = self._executor.now() + at_most
        for outcome, (_, mine) in self._followed.copy().items():
            if mine:
                await self._executor.wait(outcome, max(0, deadline - self._executor.now()))
        await self._writer.drain(deadline)

    async def finish(self, final: Snapshot) -> None:
        if (problem := await self.save_alone(final, patiently=True)) is not None:
            raise CheckpointError(
                f"the final checkpoint, of step {final.step}, was not saved: {problem}"
            )
        await self.drain()
        await self._writer.tidy_up(self._policy.saved_step, self._policy.failed)

    async def _keep_without_upload(self, state: Snapshot) -> str:
        keep = partial(self._storage.keep_without_upload, state.step, lambda: state)
        folder = self._executor.detach("coordsvc-writer", keep)
        if not await self._executor.wait(folder, self._timeout) or folder.result() is None:
            return ""
        kept = f". It is kept in {folder.result()!r}, where a restart will find it"
        _log.warning("the checkpoint of step %d is not uploaded%s", state.step, kept)
        return kept

    def _start(self, rnd: Round, name: str, writer: int, state: Snapshot) -> Future[bool]:
        mine = writer + (self._client.group_rank or 0) == self._client.task_id
        write = self._writer.begin(state, self._policy.failed) if mine else None
        follow = partial(self._follow, rnd, name, writer, state.step, write)
        outcome = self._executor.start(f"following the checkpoint of step {state.step}", follow)
        self._followed[outcome] = (state.step, mine)
        outcome.add_done_callback(self._followed.pop)
        return outcome

    async def _follow(
        self, rnd: Round, name: str, writer: int, step: int, write: Write | None
    ) -> bool:
        """Says whether the checkpoint is complete."""
        ok = write is None or await self._writer.problem_with(write) is None
        if write is not None and ok:
            self._policy.on_saved(step)
            self._report(saved=True)
        try:
            # The writer keeps to the timeout itself, unless its whole process is stuck.
            timeout = or_none(self._timeout + _TIME_TO_REPORT)
            release = await rnd.side_barrier(name, ok=ok, timeout=timeout)
        except BarrierTimeout:
            return False
        except CoordinationError:
            return write is not None and ok  # This worker is out of the round.
        if writer not in release.members and release.leader == self._client.task_id:
            _log.warning(
                "the checkpoint of step %d was not saved: its writer, task %d, has dropped out",
                *(step, writer),
            )
        self._report(saved=(saved := self._policy.on_release(step, writer, release)))
        return saved

    def _report(self, *, saved: bool) -> None:
        self._failures += not saved
        name = "checkpoint_step" if saved else "checkpoint_failures"
        with suppress(InvalidRequest):  # The program's own metrics may have taken all the room.
            self._client.report({name: self._policy.saved_step if saved else self._failures})


def _steps_of(followed: dict[Future[bool], tuple[int, bool]]) -> set[int]:
    return {step for step, _ in followed.copy().values()}
