"""A worker's state, and all that moves or computes arrays. Failures come back as events."""

import logging
from collections.abc import Awaitable, Callable, Collection
from contextlib import closing
from functools import partial
from typing import Any

from coordsvc_client import Client, InvalidRequest
from coordsvc_client.jax._arrays.digests import leaf_digests
from coordsvc_client.jax._arrays.heap import trim_heap
from coordsvc_client.jax._arrays.snapshot import Snapshot
from coordsvc_client.jax._data_parallel import effects as do
from coordsvc_client.jax._data_parallel import events as on
from coordsvc_client.jax._data_parallel.attempt import Attempt, Hook, Vote
from coordsvc_client.jax._data_parallel.replay import Readiness, Rehearsal, Replay
from coordsvc_client.jax._errors import StepAborted, release_frames
from coordsvc_client.jax._executor import Executor
from coordsvc_client.jax._mesh.copy import Offer, differing_leaves, receive_state
from coordsvc_client.jax._mesh.departures import News
from coordsvc_client.jax._mesh.feed import Feed
from coordsvc_client.jax._mesh.follower import Busy, Follower, Overflow
from coordsvc_client.jax._mesh.links import WaitLimit
from coordsvc_client.jax._mesh.mesh import Mesh
from coordsvc_client.jax._mesh.port import DataPort, Endpoint, Purpose
from coordsvc_client.jax._mesh.records import Record, Sum
from coordsvc_client.jax._mesh.ring import Ring
from coordsvc_client.jax._tracing import tracer_of

_log = logging.getLogger("coordsvc_client.jax")

RunStepFn = Callable[[Any, Attempt], Awaitable[Any]]
# A join frees the joiner's own state at once, and the copy that replaced it in the next steps.
_TRIMS_AFTER_A_JOIN = 3
_IDLE_AFTER = 0.25


class DataPlane:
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
        self.state = state
        self.round: on.RoundBegan
        self.endpoint: Endpoint
        self._client = client
        self._host = host
        self._step_fn = step_fn
        self._executor = executor
        self._tracer = tracer_of(client)
        self._ring = ring or Ring()
        self._feed = Feed(self._ring.traffic)
        self._follower: Follower | None = None
        self._sums: list[Sum] | None = None
        """Of the attempt under way, if anybody follows this member."""
        self._background, self._readiness = background, Readiness()
        self._must_compile_digests = background
        """Or the members would wait for that at a joiner's admission."""
        self._trims_due = 0
        self._mesh: Mesh | None = None
        self._offer: Offer | None = None
        self._proposed: tuple[Snapshot, list[Hook]] | None = None

    def listen(self, secret: bytes) -> Endpoint:
        task_id, encrypted = self._client.task_id, self._client.encrypted
        assert task_id is not None
        port = DataPort(self._host, task_id, secret, encrypted=encrypted, tracer=self._tracer)
        self._mesh, self.endpoint = Mesh(port), port.endpoint
        port.serve(Purpose.FEED, self._feed.admit)
        return port.endpoint

    def open_round(self, kept: Collection[int], timeout: float) -> None:
        mesh, rnd = self._open_mesh, self.round
        to, from_ = ({each} & set(kept) for each in (rnd.successor, rnd.predecessor))
        mesh.drop(Purpose.RING, but_to=to, but_from=from_)
        if len(rnd.members) > 1:
            mesh.expect(rnd.predecessor, Purpose.RING, rnd.number)
        self._offer = Offer(rnd.joined, rnd.number, timeout)
        mesh.port.serve(Purpose.COPY, self._offer.admit)
        mesh.port.serve(Purpose.DIGESTS, self._offer.admit_for_digests)

    def offer_state(self) -> None:
        assert self._offer is not None
        self._offer.give(self.state)

    def end_round(self) -> None:
        """Lets go of every state but the current one."""
        self._proposed = self._sums = None
        if self._offer is not None:
            for purpose in (Purpose.COPY, Purpose.DIGESTS):
                self._open_mesh.port.serve(purpose, None)
            self._offer.withdraw()
            self._offer = None

    def drop_ring(self) -> None:
        if self._mesh is not None:
            self._mesh.drop(Purpose.RING)

    async def adopt(self) -> None:
        assert self._proposed is not None
        if self.round.step and self.endpoint.task_id not in self.round.sources:
            _warn_if_resharded(self.state, self._proposed[0])
        self.state, hooks = self._proposed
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

        def take() -> on.Event:
            state = self._proposed[0] if self._proposed else self.state
            return on.DigestsTaken(tuple(self._digests_of(state)), state.names())

        return await self._executor.offload(take)

    def close(self) -> None:
        self.end_round()
        self.close_feed()
        self.unfollow()
        self._ring.close()
        if self._mesh is not None:
            self._mesh.close()

    async def dial(self, successor: Endpoint, timeout: float, news: News) -> dict[int, str]:
        if successor.task_id != self.endpoint.task_id:
            link = (successor, Purpose.RING, self.round.number, WaitLimit(timeout, news))
            try:
                with self._tracer.waiting("dial"):
                    await self._executor.offload(partial(self._open_mesh.connect, *link))
            except StepAborted as error:
                return {successor.task_id: str(error)}
        return {}

    async def ping(
        self, peers: list[Endpoint], timeout: float, news: News, *, both_ways: bool = False
    ) -> dict[int, str]:
        test = partial(self._open_mesh.unreachable, both_ways=both_ways)
        with self._tracer.waiting("ping"):
            return await self._executor.offload(partial(test, peers, WaitLimit(timeout, news)))

    async def copy(self, provider: Endpoint, timeout: float, news: News) -> on.Event:
        limit = WaitLimit(timeout, news)
        try:
            self.state = await self._executor.offload(
                partial(self._copy_from, provider, self.state, limit)
            )
        except StepAborted as error:
            return on.CopyFailed(str(error))
        return on.Copied()

    async def compare(self, provider: Endpoint, timeout: float, news: News) -> on.Event:
        limit = WaitLimit(timeout, news)
        try:
            return await self._executor.offload(partial(self._compare_with, provider, limit))
        except StepAborted as error:
            return on.CopyFailed(str(error))

    async def run_step(
        self, timeout: float, news: News, vote: Vote, snapshot: Callable[[], Snapshot | None]
    ) -> on.Event:
        mesh, rnd = self._open_mesh, self.round
        outgoing = mesh.link_to(rnd.successor, Purpose.RING)
        incoming = mesh.link_from(rnd.predecessor, Purpose.RING)
        self._ring.form(rnd.rank, len(rnd.members), outgoing, incoming)
        await self._trim_after_joins()
        limit, began = WaitLimit(timeout, news), self._executor.now()
        attempt = self._attempt(rnd, self._ring, limit, self._executor, self._tracer, vote)
        attempt.sums = self._sums = [] if self._feed.begin_attempt(snapshot) else None
        attempt.may_break_off = self._background and self._readiness.lacks(self.state)
        self._proposed = await self._call_step_fn(attempt)
        if self._background and attempt.runs_a_shard:
            self._readiness.note()
        if attempt.broke_off:
            # Now, while the others compile too. It has sent nothing, so they do not notice.
            await self.rehearse(rnd.members, rnd.rank)
            return await self.run_step(timeout, news, vote, snapshot)
        if attempt.failure is None:
            seconds = self._executor.now() - began - attempt.seconds_in_sums
            return on.StepFinished(attempt.ready, seconds)
        sent = outgoing.sent if outgoing and not outgoing.failed else None
        starved_at = incoming.received if incoming and incoming.failed else None
        waited = attempt.limit.last_wait
        return on.StepFailed(attempt.failure, waited, sent, starved_at, attempt.seconds_in_sums)

    async def rehearse(self, members: tuple[int, ...], rank: int) -> None:
        """The step is that of the state which this worker holds, however old that is."""
        if self._readiness.lacks(self.state):
            self._readiness.note()
            await self._call_step_fn(Rehearsal(self.state.step, members, rank, self._executor))

    def pass_on(self) -> None:
        if (sums := self._sums) is not None:
            rnd = self.round
            self._feed.pass_on(Record(rnd.step, rnd.members, rnd.rank, sums[:]))
            sums.clear()

    def close_feed(self) -> None:
        self._feed.close()

    def follow(self, source: Endpoint) -> None:
        dial = partial(self._open_mesh.port.dial, source, Purpose.FEED, 0)
        self._follower = Follower(dial, self.state)

    def unfollow(self) -> None:
        if self._follower is not None:
            self._follower.close()
        self._follower = None

    async def advance(self, request: do.Advance, commit: Vote) -> on.Event:
        follower = self._follower
        assert follower is not None
        with self._tracer.joining(request.stage, request.behind):
            try:
                taken = await self._executor.offload(partial(follower.take, _IDLE_AFTER))
            except StepAborted as error:
                return on.FeedLost(str(error), isinstance(error, Busy), isinstance(error, Overflow))
            if taken is None:
                return on.FeedIdle(follower.received)
            if isinstance(taken, Snapshot):
                self.state = taken
                await self._executor.offload(trim_heap)
                return on.FeedCopied(taken.step)
            began = self._executor.now()
            if compiles := self._readiness.lacks(self.state) or request.compiles:
                self._readiness.note()
            replay = Replay(taken, self._executor, commit, compiles=compiles)
            if (proposed := await self._call_step_fn(replay)) is None:
                return on.ReplayFailed(taken.step, replay.failure or "")
            if request.compiles:
                _warn_if_resharded(self.state, proposed[0])
            self.state = proposed[0]
            await self._compile_digests()
        behind = None if follower.has_ended else follower.latest - self.state.step
        return on.Replayed(behind, self._executor.now() - began)

    def _digests_of(self, state: Snapshot) -> list[int]:
        return leaf_digests(state)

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

    async def _trim_after_joins(self) -> None:
        if self.round.joined:
            self._trims_due = _TRIMS_AFTER_A_JOIN
        if self._trims_due:
            self._trims_due -= 1
            await self._executor.offload(trim_heap)

    async def _propose(self, attempt: Attempt) -> Snapshot:
        returned = await self._step_fn(self.state.lend(), attempt)
        attempt.check_vote()
        if not attempt.committed:
            self.state.check_not_donated()
        proposed = self.state.succeeded_by(returned)
        await attempt.finish(proposed.values)
        return proposed

    @property
    def _open_mesh(self) -> Mesh:
        assert self._mesh is not None
        return self._mesh

    def _copy_from(self, provider: Endpoint, like: Snapshot, limit: WaitLimit) -> Snapshot:
        rnd, port = self.round, self._open_mesh.port
        with (
            self._tracer.waiting("copy"),
            closing(port.dial(provider, Purpose.COPY, rnd.number, limit)) as link,
        ):
            return receive_state(link, rnd.step, like, limit)

    def _compare_with(self, provider: Endpoint, limit: WaitLimit) -> on.Event:
        port, number = self._open_mesh.port, self.round.number
        with (
            self._tracer.waiting("comparison"),
            closing(port.dial(provider, Purpose.DIGESTS, number, limit)) as link,
        ):
            return on.Compared(tuple(differing_leaves(link, self.state, limit)))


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
