"""One worker's way through the rounds of `train`.

begin_loop
connect_peers   only after a change of members or an aborted step; joiners then copy the state
step_fn
end_loop        the vote: the new state is adopted if every member is there and none objects
"""

import inspect
import json
import logging
import os
import time
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from coordsvc_client import (
    BarrierTimeout,
    CoordinationError,
    InvalidRequest,
    JobFinished,
    KeyExists,
    Preempted,
    Release,
)
from coordsvc_client.jax._arguments import or_none
from coordsvc_client.jax._checkpoints import Checkpoints
from coordsvc_client.jax._errors import StepAborted
from coordsvc_client.jax._group import DepartureWatch, Group
from coordsvc_client.jax._links import Patience
from coordsvc_client.jax._port import PROTOCOL, DataPort, Endpoint
from coordsvc_client.jax._resume import Resumer
from coordsvc_client.jax._retries import count_retry, stop_job
from coordsvc_client.jax._runtime import AsyncRuntime, Runtime, resolved, resolved_here, spawn
from coordsvc_client.jax._saver import Saver
from coordsvc_client.jax._state import Snapshot
from coordsvc_client.jax._step import Attempt, Step, SyncStep, root_key

_log = logging.getLogger("coordsvc_client.jax")

_SECRET_KEY = "coordsvc.jax/secret"
# After a timeout in the ring, the healthy members need this long to reach the vote.
_TIME_TO_VOTE = 5.0
_FAILED_COPIES = 5
_SAVE_PATIENCE_AFTER_ERROR = 30.0


@dataclass(frozen=True)
class Options:
    steps: int
    seed: int
    checkpoints: Checkpoints | None
    step_timeout: float
    first_step_timeout: float
    max_retries: int
    data_host: str


class Trainer:
    def __init__(
        self,
        client: Any,
        state: Snapshot,
        step_fn: Callable[[Any, Any], Any],
        options: Options,
        runtime: Runtime,
    ) -> None:
        self._client = client
        self._state = state
        self._step_fn = step_fn
        self._options = options
        self._runtime = runtime
        self._root_key = root_key(options.seed)
        self._saver: Saver | None = None
        self._resumer: Resumer | None = None
        self._claimed_step = state.step
        self._port: DataPort | None = None
        self._group: Group | None = None
        self._watch: DepartureWatch | None = None
        self._abort_cause: str | None = None
        """Why the last attempt was aborted, if it was."""
        self._pause = 0.0
        self._failed_copies = 0

    async def run(self) -> Snapshot:
        try:
            await self._set_up()
            await self._train()
        except JobFinished:
            if self._state.step < self._options.steps:
                raise
        except Preempted:
            await self._drain(float("inf"))
            raise
        except BaseException as error:
            # The program may go on for long before it leaves the job, and the others would wait.
            leaving = spawn("coordsvc-drop-out", lambda: resolved_here(self._client.drop_out()))
            self._close_group()
            if isinstance(error, Exception):
                await self._runtime.offload(lambda: wait([leaving], 1))
                await self._drain(_SAVE_PATIENCE_AFTER_ERROR)
            raise
        finally:
            self._close_group()
            if self._port is not None:
                self._port.close()
            self._runtime.close()
        return self._state

    async def _set_up(self) -> None:
        if (checkpoints := self._options.checkpoints) is not None:
            storage = checkpoints._storage(self._runtime)
            await self._runtime.offload(storage.prepare)
            every, timeout = checkpoints._every, checkpoints._timeout
            self._saver = Saver(self._client, storage, every, timeout, self._runtime)
            self._resumer = Resumer(storage, self._saver.failed)
        with suppress(KeyExists):
            await resolved(self._client.kv.set(_SECRET_KEY, os.urandom(32)))
        secret = await resolved(self._client.kv.get(_SECRET_KEY))
        self._port = DataPort(self._options.data_host, self._client.task_id, secret)

    async def _train(self) -> None:
        await self._run_rounds()
        # The loop ends at once for a source that has claimed a checkpoint of the last step.
        while self._state.step < self._options.steps and not await self._resume():
            await resolved(self._client.drop_out())
            await self._run_rounds()
        if self._saver is not None:
            await self._drain(float("inf"))
            await self._runtime.offload(partial(self._saver.save_alone, self._state))

    async def _run_rounds(self) -> None:
        rounds = self._client.loop(
            self._options.steps,
            start=self._runtime.for_client(self._claim_step),
            timeout=or_none(self._options.step_timeout),
            on_timeout="exclude",
        )
        advance = partial(anext if hasattr(rounds, "__anext__") else next, rounds, None)
        while (rnd := await self._insist(advance)) is not None:
            with rnd:
                try:
                    await self._run_round(rnd)
                finally:
                    if self._group is not None:
                        self._group.end_round()

    async def _claim_step(self) -> int:
        """The latest step that this worker holds, or could restore if the job needed it to."""
        self._claimed_step = self._state.step
        if self._resumer is not None and (await resolved(self._client.status())).state == "cold":
            stored = await self._runtime.offload(self._resumer.latest_step)
            self._claimed_step = max(self._state.step, stored)
        return self._claimed_step

    async def _resume(self) -> bool:
        assert self._resumer is not None
        assert self._saver is not None
        restore = partial(self._resumer.restore, self._claimed_step, self._state)
        if (restored := await self._runtime.offload(restore)) is not None:
            self._state, self._saver.saved_step = restored, restored.step
        return restored is not None

    async def _run_round(self, rnd: Any) -> None:
        timeout = self._options.first_step_timeout if rnd.joined else self._options.step_timeout
        peers = None
        if rnd.joined or rnd.departed or self._group is None:
            peers = await self._connect_peers(rnd, timeout)
            if peers is None or not await self._catch_up(rnd, peers):
                await resolved(self._client.drop_out())
                return
        group, watch = self._group, self._watch
        assert group is not None
        assert watch is not None
        attempt = Attempt(rnd, group.ring, Patience(timeout, lambda: watch.news), self._runtime)
        proposed = await self._try_step(attempt, group, peers)
        if attempt.failure is not None:
            group.ring.close()
            timeout = max(0, timeout - attempt.patience.last_wait)
        await self._vote(rnd, proposed, attempt.failure, timeout)

    async def _connect_peers(self, rnd: Any, timeout: float) -> dict[int, Endpoint] | None:
        """Exchanges addresses. None if the round's step is that of an unusable checkpoint."""
        assert self._port is not None
        if self._watch is None and not rnd.just_joined:
            raise InvalidRequest(
                "this client has run rounds before, but a job has one train and no other loop; "
                "do periodic work inside step_fn, or use another job for each phase"
            )
        self._close_group()
        if self._watch is None or rnd.joined or rnd.departed:
            self._watch = DepartureWatch(rnd)
        self._group = group = Group(self._port, rnd, self._watch, timeout)
        is_source = self._client.task_id in rnd.sources
        usable = not is_source or self._state.step == rnd.step or await self._resume()
        if is_source and usable:
            group.offer(self._state)
        host, port = self._port.endpoint[1:]
        card = {"host": host, "port": port, "settings": self._settings(), "usable": usable}
        _, cards = await self._barrier("connect_peers", card, timeout)
        if not all(each["usable"] for each in cards.values()):
            if self._saver is not None:
                self._saver.failed.add(rnd.step)
            return None
        first = next((each for each in rnd.sources if each in cards), min(cards))
        self._check_settings(first, cards[first]["settings"])
        cold_again = rnd.number > 1 and rnd.joined == rnd.members
        if (
            first == self._client.task_id
            and not rnd.preempted
            and (cold_again or self._abort_cause)
        ):
            cause = "every worker dropped out" if cold_again else self._abort_cause
            await count_retry(self._client, rnd, self._options.max_retries, str(cause))
        return {id_: Endpoint(id_, each["host"], each["port"]) for id_, each in cards.items()}

    def _settings(self) -> dict[str, int | None]:
        options = self._options
        return {
            "the protocol of coordsvc_client.jax": PROTOCOL,
            "steps": options.steps,
            "seed": options.seed,
            "checkpoints' every": options.checkpoints._every if options.checkpoints else None,
        }

    def _check_settings(self, source: int, theirs: dict[str, int | None]) -> None:
        for name, ours in self._settings().items():
            if theirs.get(name) != ours:
                raise InvalidRequest(
                    f"{name} is {ours} here, but {theirs.get(name)} for task {source}; "
                    "it must be the same for every worker"
                )

    async def _catch_up(self, rnd: Any, peers: dict[int, Endpoint]) -> bool:
        """A joiner that stayed without the state would count as a source in the next round."""
        assert self._group is not None
        if self._client.task_id in rnd.sources:
            return True
        try:
            copy = partial(self._group.copy_state, peers, self._state)
            self._state = await self._runtime.offload(copy)
        except StepAborted as error:
            self._failed_copies += not peers.keys().isdisjoint(rnd.sources)
            if self._failed_copies >= _FAILED_COPIES:
                raise CoordinationError(
                    f"this worker has failed {_FAILED_COPIES} times in a row to copy the state "
                    f"({error}); check that workers can reach each other's data_host"
                ) from None
            return False
        self._failed_copies = 0
        self._group.offer(self._state)
        return True

    async def _try_step(
        self, attempt: Attempt, group: Group, peers: dict[int, Endpoint] | None
    ) -> Snapshot:
        """The state to adopt, unless the attempt fails."""
        rnd, proposed = attempt.round, self._state
        if rnd.preempted:
            return proposed  # They save and leave now. A whole step might outlast their notice.
        try:
            if peers is not None:
                if len(peers) < rnd.world_size:
                    raise StepAborted(f"task {min(set(rnd.members) - set(peers))} has dropped out")
                await self._runtime.offload(partial(group.connect_ring, peers, attempt.patience))
            proposed = self._state.succeeded_by(await self._call_step_fn(attempt))
            await attempt.finish(proposed.values)
        except (StepAborted, BaseExceptionGroup) as error:
            if isinstance(error, BaseExceptionGroup) and error.split(StepAborted)[1] is not None:
                raise
            self._state.check_not_donated()
            attempt.give_up(str(error))
        finally:
            attempt.over = True
        return proposed

    async def _call_step_fn(self, attempt: Attempt) -> Any:
        if isinstance(self._runtime, AsyncRuntime):
            return await resolved(self._step_fn(self._state.lend(), Step(attempt, self._root_key)))
        result = self._step_fn(self._state.lend(), SyncStep(attempt, self._root_key))
        if inspect.iscoroutine(result):
            result.close()
            raise InvalidRequest("train_sync cannot await; give it a plain step_fn, or use train")
        return result

    async def _vote(
        self, rnd: Any, proposed: Snapshot, failure: str | None, timeout: float
    ) -> None:
        ballot = dict(self._saver.ballot(proposed.step)) if self._saver else {}
        if failure is not None:
            ballot["objection"] = failure
        release, ballots = await self._barrier("end_loop", ballot, timeout, ok=failure is None)
        committed = release.ok and not rnd.preempted
        if committed:
            self._state, self._abort_cause, self._pause = proposed, None, 0.0
        else:
            rnd.retry()
            self._close_group()
        if self._saver is not None and (committed or rnd.preempted):
            last = self._state.step >= self._options.steps
            await self._saver.after_vote(rnd, ballots, self._state, last=last)
        elif not release.ok:
            await self._note_abort(rnd, release, ballots)

    async def _note_abort(self, rnd: Any, release: Release, ballots: dict[int, Any]) -> None:
        if release.departed:
            self._abort_cause = f"task {', '.join(map(str, release.departed[:8]))} dropped out"
        else:
            # One member's trouble breaks its neighbours' connections, which explains nothing.
            said = {id_: ballots[id_]["objection"] for id_ in release.objected}
            first = min(said, key=lambda id_: said[id_].startswith("the connection with"))
            self._abort_cause = f"task {first} gave it up: {said[first]}"
        level = logging.WARNING if release.leader == self._client.task_id else logging.INFO
        _log.log(level, "step %d will be tried again, as %s", rnd.step, self._abort_cause)
        if not release.departed:
            # A brief fault in the network must not use up all the retries in a moment.
            await self._runtime.offload(partial(time.sleep, self._pause))
            self._pause = min(self._pause * 2 or 0.05, 2.0, self._options.step_timeout / 2)

    async def _barrier(
        self, name: str, said: dict[str, Any], timeout: float, *, ok: bool = True
    ) -> tuple[Release, dict[int, Any]]:
        """The release, and what each of its members said."""
        payload = json.dumps(said).encode() if said else None
        arrive = partial(self._client.barrier, name, ok=ok, payload=payload, on_timeout="exclude")
        slack = min(_TIME_TO_VOTE, self._options.step_timeout)
        timeouts = iter([timeout + slack])
        release: Release = await self._insist(
            lambda: arrive(timeout=or_none(next(timeouts, self._options.step_timeout)))
        )
        heard = {id_: json.loads(each) for id_, each in release.payloads.items()}
        return release, {id_: heard.get(id_, {}) for id_ in release.members}

    async def _insist(self, arrive: Callable[[], Any]) -> Any:
        """A minority may not exclude the rest, so it can only wait again."""
        timeouts = 0
        while True:
            try:
                return await resolved(arrive())
            except BarrierTimeout as error:
                if self._client.task_id in error.missing:
                    continue  # News of a timeout that this worker caused.
                _log.warning("most of the workers are late: %s", error)
                if (timeouts := timeouts + 1) > (allowed := self._options.max_retries):
                    what = f"step {self._state.step} has timed out again and again"
                    await stop_job(self._client, what, allowed, "most of the workers are stuck")

    async def _drain(self, at_most: float) -> None:
        if self._saver is not None:
            await self._runtime.offload(partial(self._saver.drain, at_most))

    def _close_group(self) -> None:
        group, self._group = self._group, None
        if group is not None:
            group.close()
