"""The data plane of `train`: it calls `step_fn`, for a step, a replay or a rehearsal."""

import logging
from collections.abc import Awaitable, Callable
from typing import Any

from coordsvc_client import Client, InvalidRequest
from coordsvc_client.jax._arrays.snapshot import Snapshot
from coordsvc_client.jax._data_parallel.attempt import Attempt, Hook, Vote
from coordsvc_client.jax._data_parallel.replay import Readiness, Rehearsal, Replay
from coordsvc_client.jax._errors import StepAborted, release_frames
from coordsvc_client.jax._executor import Executor
from coordsvc_client.jax._lockstep import events as on
from coordsvc_client.jax._lockstep.plane import Plane, TakeSnapshot, failure_in_ring
from coordsvc_client.jax._mesh.departures import News
from coordsvc_client.jax._mesh.links import WaitLimit
from coordsvc_client.jax._mesh.records import Record
from coordsvc_client.jax._mesh.ring import Ring

_log = logging.getLogger("coordsvc_client.jax")

RunStepFn = Callable[[Any, Attempt], Awaitable[Any]]


class DataPlane(Plane):
    _attempt = Attempt

    def __init__(
        self,
        client: Client,
        host: str,
        state: Snapshot,
        step_fn: RunStepFn,
        executor: Executor,
        *,
        background: bool,
        ring: Ring | None = None,
    ) -> None:
        self._ring = ring or Ring()
        super().__init__(client, host, state, executor, self._ring.traffic)
        self._step_fn = step_fn
        self._background, self._readiness = background, Readiness()
        self._must_compile_digests = background
        """Or the members would wait for that at a joiner's admission."""
        self._hooks: list[Hook] = []

    def offer_state(self, snapshot: TakeSnapshot) -> None:
        """It needs no snapshot, since no vote succeeds until every joiner has its copy."""
        assert self._offer is not None
        self._offer.give(self.state)

    def end_round(self) -> None:
        self._hooks = []
        super().end_round()

    async def adopt(self) -> None:
        assert self._proposed is not None
        if self.round.step and self.endpoint.task_id not in self.round.sources:
            _warn_if_resharded(self.state, self._proposed)
        self.state, hooks = self._proposed, self._hooks
        self.end_round()
        await self._compile_digests()
        for hook in hooks:
            await hook(self.state.lend())
            if (name := self.state.deleted_leaf()) is not None:
                raise InvalidRequest(
                    f"a function given to after_commit has donated the leaf {name!r} of the state, "
                    "which the next step needs; let it only read the state"
                )

    async def take_digests(self) -> on.Event:
        self._must_compile_digests = False
        return await super().take_digests()

    def close(self) -> None:
        super().close()
        self._ring.close()

    async def run_step(
        self, timeout: float, news: News, vote: Vote, snapshot: TakeSnapshot
    ) -> on.Event:
        rnd, (outgoing, incoming) = self.round, self._ring_links()
        self._ring.form(rnd.rank, len(rnd.members), outgoing, incoming)
        await self._trim_after_joins()
        limit, began = WaitLimit(timeout, news), self._executor.now()
        attempt = self._attempt(rnd, self._ring, limit, self._executor, self._tracer, vote)
        attempt.sums = self._sums = [] if self._feed.begin_attempt(snapshot) else None
        attempt.may_break_off = self._background and self._readiness.lacks(self.state)
        self._proposed, self._hooks = await self._call_step_fn(attempt) or (None, [])
        if self._background and attempt.runs_a_shard:
            self._readiness.note()
        if attempt.broke_off:
            # Now, while the others compile too. It has sent nothing, so they do not notice.
            await self.rehearse(rnd.members, rnd.rank)
            return await self.run_step(timeout, news, vote, snapshot)
        if attempt.failure is None:
            seconds = self._executor.now() - began - attempt.seconds_in_sums
            return on.StepFinished(attempt.ready, seconds)
        waits = attempt.limit.last_wait, attempt.seconds_in_sums
        return failure_in_ring(attempt.failure, outgoing, incoming, *waits)

    async def rehearse(self, members: tuple[int, ...], rank: int) -> None:
        """The step is that of the state which this worker holds, however old that is."""
        if self._readiness.lacks(self.state):
            self._readiness.note()
            await self._call_step_fn(Rehearsal(self.state.step, members, rank, self._executor))

    async def _replay(
        self, record: Record, compiles: bool, allow_donation: Callable[[], Awaitable[None]]
    ) -> str | None:
        if runs_a_shard := self._readiness.lacks(self.state) or compiles:
            self._readiness.note()
        replay = Replay(record, self._executor, lambda _: allow_donation(), compiles=runs_a_shard)
        if (proposed := await self._call_step_fn(replay)) is None:
            return replay.failure or ""
        if compiles:
            _warn_if_resharded(self.state, proposed[0])
        self.state = proposed[0]
        await self._compile_digests()
        return None

    async def _begin(self, attempt: Attempt) -> None:
        attempt.limit.check()

    async def _compile_digests(self) -> None:
        if self._must_compile_digests:
            await self.take_digests()

    async def _call_step_fn(self, attempt: Attempt) -> tuple[Snapshot, list[Hook]] | None:
        """None if the attempt was given up."""
        try:
            await self._begin(attempt)
            proposed = await self._propose(attempt)
        except (StepAborted, BaseExceptionGroup) as error:
            others = isinstance(error, BaseExceptionGroup) and error.split(StepAborted)[1]
            if others or attempt.committed:
                raise
            attempt.check_vote()
            self.state.check_not_donated()
            attempt.give_up(str(error) or "step_fn raised StepAborted")
            release_frames(error)
        finally:
            hooks = attempt.close()
        if attempt.failure is None:
            return proposed, hooks
        proposed = self.state  # This frame may live on in a traceback.
        return None

    async def _propose(self, attempt: Attempt) -> Snapshot:
        returned = await self._step_fn(self.state.lend(), attempt)
        attempt.check_vote()
        if not attempt.committed:
            self.state.check_not_donated()
        proposed = self.state.succeeded_by(returned)
        await attempt.finish(proposed.values)
        return proposed


def _warn_if_resharded(copied: Snapshot, stepped: Snapshot) -> None:
    """A joiner's copy lies as its initial state did, so its first step was another program."""
    for index, (old, new) in enumerate(zip(copied.values, stepped.values, strict=True)):
        before, after = (getattr(each, "sharding", None) for each in (old, new))
        if before and after and before.shard_shape(old.shape) != after.shard_shape(new.shape):
            _log.warning(
                "a step changes the sharding of the leaf %r, so a joiner's first step may round "
                "otherwise than the others'; shard the initial state as steps leave it",
                stepped.names()[index],
            )
            return
