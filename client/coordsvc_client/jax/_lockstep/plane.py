"""A worker's state, and all that moves it between workers. Failures come back as events."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection
from contextlib import closing
from functools import partial

from coordsvc_client import Client
from coordsvc_client.jax._arrays.digests import leaf_digests
from coordsvc_client.jax._arrays.heap import trim_heap
from coordsvc_client.jax._arrays.snapshot import Snapshot
from coordsvc_client.jax._errors import StepAborted
from coordsvc_client.jax._executor import Executor
from coordsvc_client.jax._lockstep import effects as do
from coordsvc_client.jax._lockstep import events as on
from coordsvc_client.jax._mesh.copy import Offer, differing_leaves, receive_state
from coordsvc_client.jax._mesh.departures import News
from coordsvc_client.jax._mesh.feed import Feed, Traffic
from coordsvc_client.jax._mesh.follower import Busy, Follower, Overflow
from coordsvc_client.jax._mesh.links import Link, WaitLimit
from coordsvc_client.jax._mesh.mesh import Mesh
from coordsvc_client.jax._mesh.port import DataPort, Endpoint, Purpose
from coordsvc_client.jax._mesh.records import Record, Sum
from coordsvc_client.jax._tracing import tracer_of

# A join frees the joiner's own state at once, and the copy that replaced it in the next steps.
_TRIMS_AFTER_A_JOIN = 3
_IDLE_AFTER = 0.25

TakeSnapshot = Callable[[], Snapshot | None]
"""Gives the state in a form that outlasts its donation, or None if that is under way."""


class Plane(ABC):
    """A training method adds what a round computes."""

    is_lent = False
    """The program may be donating the state, outside a commit."""

    def __init__(
        self,
        client: Client,
        host: str,
        state: Snapshot,
        executor: Executor,
        traffic: Traffic,
        stride: int = 1,
    ) -> None:
        self.state = state
        self.round: on.RoundBegan
        self.endpoint: Endpoint
        self._client = client
        self._host = host
        self._executor = executor
        self._tracer = tracer_of(client)
        self._stride = stride
        self._feed = Feed(traffic)
        self._follower: Follower | None = None
        self._sums: list[Sum] | None = None
        """Of the attempt under way, if anybody follows this member."""
        self._trims_due = 0
        self._mesh: Mesh | None = None
        self._offer: Offer | None = None
        self._proposed: Snapshot | None = None

    @abstractmethod
    def offer_state(self, snapshot: TakeSnapshot) -> None: ...

    @abstractmethod
    async def adopt(self) -> None: ...

    @abstractmethod
    async def rehearse(self, members: tuple[int, ...], rank: int) -> None: ...

    @abstractmethod
    async def _replay(
        self, record: Record, compiles: bool, allow_donation: Callable[[], Awaitable[None]]
    ) -> str | None:
        """Takes the state one round on, or says why it cannot."""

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

    async def take_digests(self) -> on.Event:
        def take() -> on.Event:
            state = self._in_common(self._proposed or self.state)
            return on.DigestsTaken(tuple(self._digests_of(state)), state.names())

        return await self._executor.offload(take)

    def close(self) -> None:
        self.end_round()
        self.close_feed()
        self.unfollow()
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
                partial(self._copy_from, provider, self._to_replace(), limit)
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

    def pass_on(self) -> None:
        if (sums := self._sums) is not None:
            rnd = self.round
            self._feed.pass_on(Record(rnd.step, rnd.members, rnd.rank, sums[:]))
            sums.clear()

    def close_feed(self) -> None:
        self._feed.close()

    def follow(self, source: Endpoint) -> None:
        dial = partial(self._open_mesh.port.dial, source, Purpose.FEED, 0)
        self._follower = Follower(dial, self._to_replace(), self._stride)

    def unfollow(self) -> None:
        if self._follower is not None:
            self._follower.close()
        self._follower = None

    async def advance(
        self, request: do.Advance, allow_donation: Callable[[], Awaitable[None]]
    ) -> on.Event:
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
            if (problem := await self._replay(taken, request.compiles, allow_donation)) is not None:
                return on.ReplayFailed(taken.step, problem)
        behind = None if follower.has_ended else follower.latest - self.state.step
        return on.Replayed(behind, self._executor.now() - began)

    def _to_replace(self) -> Snapshot:
        """What a copy is to be shaped and placed like."""
        return self.state

    def _in_common(self, state: Snapshot) -> Snapshot:
        """The part that is the same on every member."""
        return state

    def _digests_of(self, state: Snapshot) -> list[int]:
        return leaf_digests(state)

    async def _trim_after_joins(self) -> None:
        if self.round.joined:
            self._trims_due = _TRIMS_AFTER_A_JOIN
        if self._trims_due:
            self._trims_due -= 1
            await self._executor.offload(trim_heap)

    @property
    def _open_mesh(self) -> Mesh:
        assert self._mesh is not None
        return self._mesh

    def _ring_links(self) -> tuple[Link | None, Link | None]:
        mesh, rnd = self._open_mesh, self.round
        outgoing = mesh.link_to(rnd.successor, Purpose.RING)
        return outgoing, mesh.link_from(rnd.predecessor, Purpose.RING)

    def _copy_from(self, provider: Endpoint, like: Snapshot, limit: WaitLimit) -> Snapshot:
        rnd, port = self.round, self._open_mesh.port
        with (
            self._tracer.waiting("copy"),
            closing(port.dial(provider, Purpose.COPY, rnd.number, limit)) as link,
        ):
            return receive_state(link, rnd.step, like, limit)

    def _compare_with(self, provider: Endpoint, limit: WaitLimit) -> on.Compared:
        port, number = self._open_mesh.port, self.round.number
        with (
            self._tracer.waiting("comparison"),
            closing(port.dial(provider, Purpose.DIGESTS, number, limit)) as link,
        ):
            return on.Compared(tuple(differing_leaves(link, self._in_common(self.state), limit)))


def failure_in_ring(
    reason: str, outgoing: Link | None, incoming: Link | None, waited: float, seconds_in_sums: float
) -> on.StepFailed:
    sent = outgoing.sent if outgoing and not outgoing.failed else None
    starved_at = incoming.received if incoming and incoming.failed else None
    return on.StepFailed(reason, waited, sent, starved_at, seconds_in_sums)
