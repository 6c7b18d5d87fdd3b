"""The driver of one process of a group. Its machine sees only its counterparts, as the members."""

from dataclasses import asdict, replace
from math import inf
from typing import Any

from coordsvc_client import Client, InvalidRequest, Release
from coordsvc_client._host.exits import is_normal_exit
from coordsvc_client.jax._arrays.snapshot import Snapshot
from coordsvc_client.jax._checkpoint.saver import Saver
from coordsvc_client.jax._data_parallel.driver import StepDriver
from coordsvc_client.jax._data_parallel.groups import agreement
from coordsvc_client.jax._data_parallel.groups.plane import GroupPlane
from coordsvc_client.jax._executor import Executor
from coordsvc_client.jax._group.mates import Mates
from coordsvc_client.jax._lockstep import effects as do
from coordsvc_client.jax._lockstep import events as on
from coordsvc_client.jax._lockstep.options import Options

_LOOK_UP_EVERY = 0.25
# A process that has given up a step waits so long for the others, who may be in a collective.
_PATIENCE_ALONE = 30.0
_ONCE_A_GROUP = do.Log | do.CountRetry | do.ExemptNextRound


class GroupDriver(StepDriver):
    _plane: GroupPlane

    def __init__(
        self,
        client: Client,
        options: Options,
        executor: Executor,
        plane: GroupPlane,
        saver: Saver | None,
        mates: Mates,
    ) -> None:
        super().__init__(client, options, executor, plane, saver)
        self._mates, self._rank, self._size = mates, mates.rank, client.group_size
        self._first_s_time = 0.0
        self._before_restoring: Snapshot | None = None

    async def _train(self) -> None:
        try:
            await super()._train()
        except SystemExit as leaving:
            # That would count as done, and nobody would restart this process for its mates.
            if is_normal_exit(leaving):
                words = await self._exchange(agreement.TOPIC, ("exit", None), self._patience_alone)
                if words is None:
                    raise agreement.one_sided(f"rank {self._rank} alone exits") from leaving
                agreement.same_place([each[:2] for each in words])
            raise

    @property
    def _patience_alone(self) -> float:
        return min(_PATIENCE_ALONE, self._options.step_timeout)

    async def _prepare(self) -> None:
        options = {name: repr(value) for name, value in asdict(self._options).items()}
        said = await self._gather("start", [self._member.step, options])
        for name, ours in options.items():
            if (theirs := next((x[name] for _, x in said if x[name] != ours), None)) is not None:
                raise InvalidRequest(
                    f"{name} is {ours:.200} here, but {theirs:.200} in another process of this "
                    "group; it must be the same in all of them"
                )
        if len({step for step, _ in said}) > 1:
            self._member.disown_state()
        await super()._prepare()
        if self._saver:
            await self._saver.check_shared()

    async def _finish(self) -> None:
        if self._saver:  # One of them may have missed the news, and cannot save by itself.
            self._saver.note_saved(max(await self._gather("saved", self._saver.saved_step)))
        await super()._finish()

    def _now(self) -> float:
        return self._first_s_time

    async def _tell(self, event: on.Event) -> do.Request:
        # One process may hear of a timeout and another not. The machine only waits again for it.
        while not isinstance(event, on.TimedOut):
            if (agreed := await self._agree_on(event)) is not None:
                await self._take_back(event, agreed)
                return await super()._tell(agreed)
            await self._client.drop_out()
            event = await self._outcome_of(do.NextRound(self._steps))
        return await super()._tell(event)

    async def _agree_on(self, event: on.Event) -> on.Event | None:
        """None if this process has heard of a round that another has missed."""
        word, patience = (*agreement.word_for(event, self._rank), self._executor.now()), inf
        if is_round := isinstance(event, on.RoundBegan | on.LoopEnded):
            patience = _LOOK_UP_EVERY
        elif isinstance(event, on.StepFailed):
            await self._executor.offload(lambda: None)  # A cancelled sum may still be agreeing.
            patience = self._patience_alone
        while (words := await self._exchange(agreement.TOPIC, word, patience)) is None:
            if not is_round:
                raise agreement.one_sided(f"rank {self._rank} alone has given up the step")
            job = await self._client.status(brief=True)
            if job.tasks[self._plane.endpoint.task_id].state != "synced":
                return None
        agreed = agreement.merged(event, [each[:2] for each in words], self._rank)
        self._first_s_time = words[0][2]
        return agreed

    async def _take_back(self, own: on.Event, agreed: on.Event) -> None:
        """What has succeeded here, and not in every process."""
        before, self._before_restoring = self._before_restoring, None
        if isinstance(own, on.Copied):
            await self._plane.settle_copy(keep=isinstance(agreed, on.Copied))
        elif before is not None and not isinstance(agreed, on.Restored):
            self._plane.state = before
        elif isinstance(agreed, on.LeftOut) and own != agreed:
            await self._client.drop_out()

    async def _gather(self, topic: str, word: Any) -> list[Any]:
        return await self._exchange(topic, word, inf) or []

    async def _exchange(self, topic: str, word: Any, patience: float) -> list[Any] | None:
        words = self._mates.give(topic, word)
        if not await self._executor.wait(words, patience):
            self._mates.withdraw(topic)
            await self._executor.wait(words)
        return words.result()

    async def _outcome_of(self, request: do.Request) -> on.Event:
        if isinstance(request, do.Restore):
            self._before_restoring = self._plane.state
        return await super()._outcome_of(request)

    async def _obey(self, order: do.Order) -> None:
        if isinstance(order, do.ConsiderSaving):  # To the saver, a group is its first task.
            members = tuple(each - self._rank for each in order.members)
            ballots = {each - self._rank: ballot for each, ballot in order.ballots.items()}
            order = replace(order, members=members, ballots=ballots)
        if not (self._rank and isinstance(order, _ONCE_A_GROUP)):
            await super()._obey(order)

    def _among_peers(self, tasks: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(each for each in tasks if each % self._size == self._rank)

    def _as_seen(self, release: Release, *, is_vote: bool = False) -> Release:
        """The first processes' ballots count for all, since only there may mates' saves differ."""
        shift, peers = self._rank * is_vote, self._among_peers
        members, said = peers(release.members), release.payloads
        payloads = {each: said[each - shift] for each in members if each - shift in said}
        departed, objected = peers(release.departed), peers(release.objected)
        return replace(
            release, members=members, departed=departed, objected=objected, payloads=payloads
        )
