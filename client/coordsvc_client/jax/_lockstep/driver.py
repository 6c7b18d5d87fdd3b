"""Carries out the machine's effects, and tells it their outcomes. It decides nothing of a round."""

import logging
import weakref
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import assert_never

from coordsvc_client import (
    BarrierTimeout,
    Client,
    CoordinationError,
    InvalidRequest,
    JobFinished,
    Preempted,
    Release,
    Round,
    Superseded,
    Unsynced,
)
from coordsvc_client.jax._arguments import or_none
from coordsvc_client.jax._arrays.sharing import Sharing
from coordsvc_client.jax._arrays.snapshot import Snapshot
from coordsvc_client.jax._checkpoint.emergency_save import EmergencySave
from coordsvc_client.jax._checkpoint.resume import Resumer
from coordsvc_client.jax._checkpoint.saver import Saver
from coordsvc_client.jax._executor import Executor
from coordsvc_client.jax._job_keys import JobKeys
from coordsvc_client.jax._lockstep import effects as do
from coordsvc_client.jax._lockstep import events as on
from coordsvc_client.jax._lockstep.ballots import (
    Ballot,
    Card,
    LinkReport,
    StateReport,
    decode,
    encode,
)
from coordsvc_client.jax._lockstep.machine import Member, Phase
from coordsvc_client.jax._lockstep.options import Options
from coordsvc_client.jax._lockstep.plane import Plane
from coordsvc_client.jax._mesh.departures import DepartureWatch
from coordsvc_client.jax._mesh.directory import Directory
from coordsvc_client.jax._mesh.port import Endpoint

_log = logging.getLogger("coordsvc_client.jax")

_SAVE_PATIENCE_AFTER_ERROR = 30.0
_JOINING = "coordsvc.joining/"


class Driver(ABC):
    """The simulator runs it too, with an executor, a data plane and a storage of its own."""

    def __init__(
        self,
        client: Client,
        options: Options,
        executor: Executor,
        plane: Plane,
        saver: Saver | None,
    ) -> None:
        assert client.task_id is not None
        self._client = client
        self._options = options
        self._executor = executor
        self._plane = plane
        self._saver = saver
        self._member = member = Member(client.task_id, plane.state.step, options)
        self._keys = JobKeys(client, options.shared(), options.max_retries)
        self._directory = Directory(client)
        self._watch = DepartureWatch(executor)
        self._sharing = Sharing(partial(_trusted_state, member, plane))
        self._emergency = saver and EmergencySave(
            client,
            saver,
            executor,
            self._sharing.snapshot,
            lambda: member.phase is Phase.BETWEEN_ROUNDS,
        )
        self._rounds: AsyncIterator[Round] | None = None
        self._steps = options.steps
        """Where that loop ends. A stop replaces it by a shorter one."""
        self._round: Round
        self._claimed = 0

    async def run(self) -> Snapshot:
        try:
            await self._train()
        except BaseException as error:
            if not (isinstance(error, JobFinished) and self._holds_final_state):
                await self._leave(error)
                raise
        finally:
            self._plane.close()
            self._executor.close()
        self._client._note_end_of_training()
        return self._plane.state

    @property
    def _holds_final_state(self) -> bool:
        return self._member.is_final(self._plane.state.step) and self._member.trusts_its_state

    async def _leave(self, error: BaseException) -> None:
        # The program may go on for long before it leaves the job, and the others would wait.
        leaving = self._executor.start("dropping out", self._drop_out_quietly)
        self._plane.drop_ring()
        if not isinstance(error, Exception):
            return
        await self._executor.wait(leaving, 1)
        # Its replacement may have been started while it was still in its grace period.
        overtaken = isinstance(error, Superseded) and self._client.preemption_notice is not None
        if self._saver and self._emergency and (overtaken or isinstance(error, Preempted)):
            await self._saver.drain()
            await self._emergency.save_if_stranded()
        elif self._saver:
            await self._saver.drain(_SAVE_PATIENCE_AFTER_ERROR)
            # A function given to after_commit has raised, and may have done so on every member.
            if self._holds_final_state and not isinstance(error, CoordinationError):
                await self._saver.save_alone(self._to_save())

    async def _train(self) -> None:
        await self._prepare()
        request = self._member.begin()
        while not isinstance(request, do.Finish):
            request = await self._tell(await self._outcome_of(request))
        await self._finish()

    async def _prepare(self) -> None:
        if self._saver:
            await self._saver.prepare(self._plane.state)
        await self._directory.publish(self._plane.listen(await self._directory.secret()))
        if self._emergency:
            self._emergency.start()

    async def _finish(self) -> None:
        if self._saver:
            await self._saver.finish(self._to_save())

    # A group's driver has its own of these three.

    def _now(self) -> float:
        return self._executor.now()

    def _among_peers(self, tasks: tuple[int, ...]) -> tuple[int, ...]:
        return tasks

    def _as_seen(self, release: Release, *, is_vote: bool = False) -> Release:
        return release

    async def _tell(self, event: on.Event) -> do.Request:
        effects = self._member.handle(event, self._now())
        for order in effects[:-1]:
            await self._obey(order)
        return effects[-1]

    @abstractmethod
    async def _run_step(self, timeout: float) -> on.Event: ...

    async def _allow_donation(self) -> None:
        for copy in self._sharing.before_donating():
            await self._executor.offload(copy)

    def _to_save(self) -> Snapshot:
        state = self._sharing.snapshot()
        assert state is not None
        return state

    async def _outcome_of(self, request: do.Request) -> on.Event:
        plane, watch = self._plane, self._watch
        match request:
            case do.RunStep(timeout):
                return await self._run_step(timeout)
            case _ if isinstance(request, do.NextRound | do.Barrier):
                return await self._wait_at_barrier(request)
            case do.TakeDigests():
                return await plane.take_digests()
            case do.Dial(timeout):
                successor = await self._directory.find(plane.round.successor)
                return on.LinksTried(await plane.dial(successor, timeout, watch.news))
            case do.Ping(peers, timeout):
                return on.LinksTried(await plane.ping(await self._find(peers), timeout, watch.news))
            case do.Recheck(peers, timeout):
                return await self._recheck(peers, timeout)
            case do.Survey() | do.Advance() | do.Rehearse():
                return await self._catch_up(request)
            case do.Copy(provider, timeout) | do.Compare(provider, timeout):
                fetch = plane.copy if isinstance(request, do.Copy) else plane.compare
                endpoint = await self._directory.find(provider)
                # The step is lost with any member, but the next attempt needs this copy too.
                with watch.only(self._round, provider) as news:
                    return await fetch(endpoint, timeout, news)
            case do.Restore(step):
                if isinstance(found := await self._resumer.restore(step, plane.state), str):
                    return on.RestoreFailed(found)
                plane.state = found
                return on.Restored(found.step)
            case do.GiveUp(reason):
                raise CoordinationError(reason)
            case do.GiveUpRetrying(what, cause):
                await self._keys.give_up_retrying(what, cause)
            case do.FailJob(reason):
                await self._keys.fail_job(reason)
        raise AssertionError(request)

    async def _obey(self, order: do.Order) -> None:  # noqa: C901 (It is one flat table.)
        match order:
            case do.Adopt():
                await self._plane.adopt()
            case do.PassOn():
                self._plane.pass_on()
            case do.ConsiderSaving(members, ballots, last):
                if self._saver:
                    state = self._to_save()
                    await self._saver.after_vote(self._round, members, ballots, state, last=last)
            case do.OpenRound(kept, timeout):
                if self._round.just_joined:
                    self._directory.forget()
                self._watch.follow(self._round)
                self._plane.open_round(kept, timeout)
            case do.DropRing():
                self._plane.drop_ring()
            case do.OfferState():
                self._plane.offer_state(self._sharing.snapshot)
            case do.CloseFeed():
                self._plane.close_feed()
            case do.Follow(source):
                self._directory.forget()
                self._plane.follow(await self._directory.find(source))
            case do.Unfollow():
                self._plane.unfollow()
            case do.ReportJoining(stage, step):
                self._report(_JOINING + stage, step)
            case do.RecordStop(step):
                await self._keys.record_stop(step)
            case do.RepeatStep():
                self._round.retry()
            case do.DropOut():
                self._plane.end_round()
                await self._client.drop_out()
            case do.ImposeOptions():
                await self._keys.impose_options()
            case do.CheckOptions():
                await self._keys.check_options(self._round)
            case do.PassOver(step, verdict):
                self._resumer.pass_over(step, verdict)
            case do.CountRetry(cause):
                if not await self._keys.is_exempt(rnd := self._round):
                    await self._keys.count_retry(rnd.step, cause, rnd.rolled_back_from or rnd.step)
            case do.ExemptNextRound():
                await self._keys.exempt_round_after(self._round)
            case do.Pause(seconds):
                await self._executor.sleep(seconds)
            case do.ReportPace(seconds):
                self._report("compute_seconds", seconds)
            case do.Log(text, warning):
                _log.log(logging.WARNING if warning else logging.INFO, "%s", text)
            case _:
                assert_never(order)

    def _report(self, name: str, value: float) -> None:
        with suppress(InvalidRequest):  # The program's metrics may have taken all the room.
            self._client.report({name: value})

    async def _catch_up(self, request: do.Survey | do.Advance | do.Rehearse) -> on.Event:
        if isinstance(request, do.Rehearse):
            await self._plane.rehearse((self._plane.endpoint.task_id,), 0)
            return on.Rehearsed()
        # A member sees its round through, as the others may be about to save.
        if self._client.preemption_notice is not None and self._member.phase is Phase.CATCHING_UP:
            return on.NothingToWaitFor()
        if isinstance(request, do.Survey):
            return await self._survey(request.brief)
        return await self._plane.advance(request, self._allow_donation)

    async def _survey(self, brief: bool) -> on.Surveyed:
        # The whole status grows with the job, and all the workers of a cold one ask at once.
        job = await self._client.status(brief=True)
        is_out = job.tasks[self._plane.endpoint.task_id].state != "synced"
        is_training = is_out and job.state == "running" and job.synced >= job.min_tasks
        if brief or not is_training:
            return on.Surveyed(is_training, job.step or 0, job.min_tasks, ())
        await self._keys.check_options()
        job = await self._client.status()
        staying = {
            task_id: task
            for task_id, task in job.tasks.items()
            if task.state == "synced" and not task.has_preemption_notice
        }
        sources = tuple(sorted(each for each, task in staying.items() if not task.reconnecting))
        return on.Surveyed(len(staying) >= job.min_tasks, job.step or 0, job.min_tasks, sources)

    async def _wait_at_barrier(self, request: do.NextRound | do.Barrier) -> on.Event:
        try:
            match request:
                case do.NextRound(steps):
                    return await self._next_round(steps)
                case do.Vote():
                    release = self._as_seen(await self._vote(request), is_vote=True)
                    return on.Voted(release, decode(Ballot, release))
                case do.ExchangeCards(card, timeout):
                    address = self._plane.endpoint[1:]
                    payload = encode(replace(card, address=address)) if card else None
                    release = self._as_seen(
                        await self._barrier("exchange_addresses", payload, timeout)
                    )
                    cards = decode(Card, release)
                    for task_id, each in cards.items():
                        if each.address is not None:
                            self._directory.note(Endpoint(task_id, *each.address))
                    return on.CardsExchanged(release, cards)
                case do.ExchangeReports(name, report, timeout):
                    release = self._as_seen(await self._barrier(name, encode(report), timeout))
                    return on.ReportsExchanged(release, decode(LinkReport, release))
                case do.ExchangeDigests(name, digests, timeout, aside):
                    meet = self._side_barrier if aside else self._barrier
                    release = self._as_seen(await meet(name, encode(digests), timeout))
                    return on.DigestsExchanged(release, decode(StateReport, release))
        except Unsynced:
            return on.LeftOut()
        except BarrierTimeout as error:
            return on.TimedOut(error.missing, str(error))

    async def _next_round(self, steps: int | None) -> on.Event:
        self._plane.end_round()
        if steps != self._steps:
            self._rounds, self._steps = None, steps
        self._rounds = self._rounds or self._client.loop(
            steps,
            start=_weakly(self._claim_step),
            timeout=or_none(self._options.step_timeout),
            on_timeout="exclude",
        )
        rnd = await anext(self._rounds, None)
        if rnd is None:
            self._rounds = None
            return on.LoopEnded(self._claimed)
        self._round, me = rnd, self._client.task_id
        rnd._lead_to(self._options.after(rnd.step))
        asks = rnd.joined and (rnd.just_joined or me == rnd.sources[0])
        self._plane.round = on.RoundBegan(
            rnd.number,
            rnd.step,
            self._among_peers(rnd.members),
            rnd.rank // self._client.group_size,
            self._among_peers(rnd.joined),
            self._among_peers(rnd.departed),
            self._among_peers(rnd.sources),
            self._among_peers(rnd.preempted),
            self._claimed,
            await self._keys.read_stop() if asks else None,
        )
        return self._plane.round

    async def _claim_step(self) -> int:
        """The latest step that this worker holds, or could restore if the job needed it to."""
        status = await self._client.status(brief=True)
        if status.tasks[self._plane.endpoint.task_id].state == "synced":
            if self._steps != self._options.steps:
                return self._member.step
            raise InvalidRequest(
                "this client has run rounds before, but a job has one train and no other loop; "
                "do periodic work inside step_fn, or use another job for each phase"
            )
        if status.state == "running":
            # Here, since `loop` yields no round at all to a worker whose `steps` is too small.
            await self._keys.check_options()
        may_resume = status.state == "cold" and self._saver is not None
        self._claimed = await self._resumer.latest_step() if may_resume else 0
        if may_resume and (initial := await self._resumer.initial_instead_of(self._plane.state)):
            self._plane.state = initial
        return max(self._member.step, self._claimed)

    async def _vote(self, vote: do.Vote) -> Release:
        ballot = self._saver.add_status(vote.ballot, vote.step) if self._saver else vote.ballot
        payload, ok = encode(ballot), ballot.objection is None
        if not vote.and_begin:
            return await self._barrier("end_loop", payload, vote.timeout, ok=ok)
        timeout = or_none(vote.timeout)
        return await self._round.end(
            ok=ok, payload=payload, retry_unless_ok=True, timeout=timeout, on_timeout="exclude"
        )

    async def _barrier(
        self, name: str, payload: bytes | None, timeout: float, *, ok: bool = True
    ) -> Release:
        return await self._client.barrier(
            name, ok=ok, payload=payload, timeout=or_none(timeout), on_timeout="exclude"
        )

    async def _side_barrier(self, name: str, payload: bytes | None, timeout: float) -> Release:
        return await self._round.side_barrier(name, payload=payload, timeout=or_none(timeout))

    @property
    def _resumer(self) -> Resumer:
        assert self._saver is not None, "only a worker with checkpoints claims or hears of one"
        return self._saver.resumer

    async def _find(self, task_ids: tuple[int, ...]) -> list[Endpoint]:
        return [await self._directory.find(each) for each in task_ids]

    async def _recheck(self, peers: tuple[int, ...], timeout: float) -> on.Event:
        def notice() -> str | None:
            return "preempted" if self._client.preemption_notice is not None else None

        gone = await self._round.wait_departure()
        there = await self._find(tuple(each for each in peers if each not in gone))
        problems = await self._plane.ping(there, timeout, notice, both_ways=True)
        if notice() or (job := await self._client.status(brief=True)).state == "finished":
            return on.NothingToWaitFor()
        running = job.state == "running" and job.synced >= job.min_tasks
        return on.Rechecked(next(iter(problems.values()), None), job.step if running else None)

    async def _drop_out_quietly(self) -> None:
        with suppress(CoordinationError):  # The error that `train` is raising says more.
            await self._client.drop_out()


def _trusted_state(member: Member, plane: Plane) -> Snapshot | None:
    """From a step's commit until its adoption, the plane's state is behind, and may be donated."""
    state = None if plane.is_lent else plane.state
    return state if state and state.step == member.step and member.trusts_its_state else None


def _weakly(method: Callable[[], Awaitable[int]]) -> Callable[[], Awaitable[int]]:
    """The client keeps its last loop after `train` has ended, and must not keep the state too."""
    reference = weakref.WeakMethod(method)

    def call() -> Awaitable[int]:
        alive = reference()
        assert alive is not None, "only the driver runs its loop"
        return alive()

    return call
