"""One worker's way through the rounds of `train`.

begin_loop
exchange_addresses  these two only after a change of members or an aborted step;
connect_ring        joiners then copy the state
step_fn
end_loop            the vote: the new state is adopted if all are there and none objects
"""

import inspect
import logging
import time
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import suppress
from functools import partial
from typing import Any

from coordsvc_client import (
    CoordinationError,
    InvalidRequest,
    JobFinished,
    JobStatus,
    Preempted,
    Release,
)
from coordsvc_client.jax._arguments import or_none
from coordsvc_client.jax._arrays.snapshot import Snapshot
from coordsvc_client.jax._checkpoint.emergency_save import Rescue
from coordsvc_client.jax._checkpoint.resume import Resumer, Unusable
from coordsvc_client.jax._checkpoint.saver import Saver
from coordsvc_client.jax._data_parallel.options import Options
from coordsvc_client.jax._data_parallel.peers import JoinFailed, Peers
from coordsvc_client.jax._data_parallel.retries import count_retry, note_preemption
from coordsvc_client.jax._data_parallel.votes import Meetings, Said
from coordsvc_client.jax._errors import CheckpointError, StepAborted
from coordsvc_client.jax._executor import AsyncRuntime, Runtime, resolved, resolved_here, spawn
from coordsvc_client.jax._mesh.links import Patience
from coordsvc_client.jax._step import Attempt, Step, SyncStep, root_key

_log = logging.getLogger("coordsvc_client.jax")

_SAVE_PATIENCE_AFTER_ERROR = 30.0
_REPORT_INTERVAL = 2.0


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
        self._meetings = Meetings(client, options)
        self._peers = Peers(client, self._meetings, runtime)
        self._saver: Saver | None = None
        self._resumer: Resumer | None = None
        self._rescue: Rescue | None = None
        self._claimed_step = state.step
        self._warming_up = False
        """A member has joined, and has not yet committed a step."""
        self._abort_cause: str | None = None
        """Why the last attempt was aborted, if it was."""
        self._round_began = self._next_report = self._pause = 0.0

    async def run(self) -> Snapshot:
        try:
            await self._set_up()
            await self._train()
        except JobFinished:
            if self._state.step < self._options.steps:
                raise
        except Preempted:
            await self._drain(float("inf"))
            if self._rescue is not None:
                with suppress(CoordinationError):
                    await self._runtime.offload(self._rescue.save_if_stranded)
            raise
        except BaseException as error:
            # The program may go on for long before it leaves the job, and the others would wait.
            leaving = spawn("coordsvc-drop-out", lambda: resolved_here(self._client.drop_out()))
            self._peers.disband()
            if isinstance(error, Exception):
                await self._runtime.offload(lambda: wait([leaving], 1))
                await self._drain(_SAVE_PATIENCE_AFTER_ERROR)
            raise
        finally:
            for part in (self._rescue, self._peers, self._runtime):
                if part is not None:
                    part.close()
        return self._state

    async def _set_up(self) -> None:
        if (checkpoints := self._options.checkpoints) is not None:
            storage = checkpoints._storage(self._runtime, self._options.seed)
            await self._runtime.offload(storage.prepare)
            every, timeout = checkpoints._every, checkpoints._timeout
            self._saver = Saver(self._client, storage, every, timeout, self._runtime)
            self._resumer = Resumer(storage, self._saver.failed)
            self._rescue = Rescue(self._client, self._saver, lambda: self._state)
        await self._peers.listen(self._options.data_host)

    async def _train(self) -> None:
        await self._run_rounds()
        # The loop ends at once for a source that has claimed a checkpoint of the last step.
        while self._state.step < self._options.steps and await self._resume() is not None:
            await resolved(self._client.drop_out())
            await self._run_rounds()
        if self._saver is not None:
            problem = await self._runtime.offload(
                partial(self._saver.save_alone, self._state, patiently=True)
            )
            if problem is not None:
                raise CheckpointError(
                    f"the final checkpoint, of step {self._state.step}, was not saved: {problem}"
                )
            await self._runtime.offload(self._saver.finish)

    async def _run_rounds(self) -> None:
        rounds = self._client.loop(
            self._options.steps,
            start=self._runtime.for_client(self._claim_step),
            timeout=or_none(self._options.step_timeout),
            on_timeout="exclude",
        )
        while (rnd := await self._next_round(rounds)) is not None:
            with rnd:
                try:
                    await self._run_round(rnd)
                except JoinFailed:
                    await resolved(self._client.drop_out())
                finally:
                    self._peers.end_round()

    async def _next_round(self, rounds: Any) -> Any:
        advance = partial(anext if hasattr(rounds, "__anext__") else next, rounds, None)
        if self._rescue is None:
            return await self._meetings.insist(advance)
        self._rescue.between_rounds = True
        try:
            return await self._meetings.insist(advance)
        finally:
            self._rescue.between_rounds = False

    async def _claim_step(self) -> int:
        """The latest step that this worker holds, or could restore if the job needed it to."""
        self._claimed_step = self._state.step
        status: JobStatus = await resolved(self._client.status())
        if status.tasks[self._client.task_id].state == "synced":
            raise InvalidRequest(
                "this client has run rounds before, but a job has one train and no other loop; "
                "do periodic work inside step_fn, or use another job for each phase"
            )
        if status.state == "running":
            # Here, since `loop` yields no round at all to a worker whose `steps` is too small.
            await self._options.check(self._client)
        elif status.state == "cold" and self._resumer is not None:
            stored = await self._runtime.offload(self._resumer.latest_step)
            self._claimed_step = max(self._state.step, stored)
        return self._claimed_step

    async def _resume(self) -> Unusable | None:
        assert self._resumer is not None
        assert self._saver is not None
        restore = partial(self._resumer.restore, self._claimed_step, self._state)
        if not isinstance(restored := await self._runtime.offload(restore), Snapshot):
            return restored
        self._state = restored
        self._saver.note_restored(restored.step)
        return None

    async def _run_round(self, rnd: Any) -> None:
        self._round_began = time.monotonic()
        self._warming_up |= bool(rnd.joined)
        options, broken = self._options, None
        timeout = options.first_step_timeout if self._warming_up else options.step_timeout
        if rnd.joined or rnd.departed or self._peers.group is None:
            cards = await self._greet(rnd, timeout)
            self._state, broken = await self._peers.connect(rnd, cards, self._state, timeout)
        group = self._peers.group
        assert group is not None
        patience = Patience(timeout, lambda: broken or group.watch.news)
        attempt = Attempt(rnd, group.ring, patience, self._runtime, self._peers.tracer)
        # The preempted save and leave now, since a whole step might outlast their notice.
        proposed = self._state if rnd.preempted else await self._try_step(attempt)
        if attempt.failure is not None:
            self._runtime.defer(group.ring.close)  # Only the ring: a joiner may still be copying.
            timeout = max(0, timeout - attempt.patience.last_wait)
        await self._vote(rnd, proposed, attempt.failure, timeout)

    async def _greet(self, rnd: Any, timeout: float) -> dict[int, Said]:
        me, cold = self._client.task_id, rnd.joined == rnd.members
        unusable = None
        if cold and me in rnd.sources:
            await self._options.impose(self._client)
            unusable = await self._resume() if self._state.step != rnd.step else None
        cards = await self._peers.greet(rnd, {"unusable": unusable}, timeout)
        first = next((each for each in rnd.sources if each in cards), min(cards))
        if first in rnd.sources and me not in rnd.sources:
            await self._options.check(self._client)
        if verdict := cards[first]["unusable"]:
            assert self._resumer is not None
            self._resumer.pass_over(rnd.step, verdict)
            raise JoinFailed
        cause = "every worker dropped out" if cold and rnd.number > 1 else self._abort_cause
        if first == me and cause and not rnd.preempted:
            await count_retry(self._client, rnd, self._options.max_retries, cause)
        return cards

    async def _try_step(self, attempt: Attempt) -> Snapshot:
        """The state to adopt, unless the attempt fails."""
        proposed, began = self._state, time.monotonic()
        try:
            attempt.patience.check()
            proposed = self._state.succeeded_by(await self._call_step_fn(attempt))
            await attempt.finish(proposed.values)
            self._report_pace(time.monotonic() - began - attempt.seconds_in_sums)
        except (StepAborted, BaseExceptionGroup) as error:
            if isinstance(error, BaseExceptionGroup) and error.split(StepAborted)[1] is not None:
                raise
            self._state.check_not_donated()
            attempt.give_up(str(error) or "step_fn raised StepAborted")
        finally:
            attempt.over = True
        return proposed

    def _report_pace(self, seconds: float) -> None:
        """The coordinator cannot see who is slow, as all wait for that one in the ring."""
        if (now := time.monotonic()) >= self._next_report and not self._warming_up:
            self._next_report = now + _REPORT_INTERVAL
            with suppress(InvalidRequest):  # The program's own metrics may have taken all the room.
                self._client.report({"compute_seconds": seconds})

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
            ballot["objection"] = failure[:1000]
        release, ballots = await self._meetings.meet("end_loop", ballot, timeout, ok=not failure)
        committed = release.ok and not rnd.preempted
        if committed:
            self._state, self._abort_cause, self._pause = proposed, None, 0.0
            self._warming_up = False
        else:
            rnd.retry()
            self._peers.disband()
        if rnd.preempted and release.leader == self._client.task_id:
            await note_preemption(self._client, rnd)
        if not (committed or rnd.preempted):
            await self._note_abort(rnd, release, ballots)
        elif self._saver is not None:
            last = self._state.step >= self._options.steps
            await self._saver.after_vote(rnd, ballots, self._state, last=last)

    async def _note_abort(self, rnd: Any, release: Release, ballots: dict[int, Said]) -> None:
        if release.departed:
            self._abort_cause = f"task {', '.join(map(str, release.departed[:8]))} dropped out"
            if time.monotonic() - self._round_began > self._options.step_timeout:
                self._abort_cause += ", or was excluded after step_timeout"
        else:
            # One member's trouble breaks its neighbours' connections, which explains nothing.
            said = {id_: ballots[id_]["objection"] for id_ in release.objected}
            telling = {
                why: id_ for id_, why in said.items() if not why.startswith("the connection")
            }
            reasons = list(telling.items())[:2] or [(said[min(said)], min(said))]
            self._abort_cause = ", and ".join(
                f"task {id_} gave it up ({why})" for why, id_ in reasons
            )
        level = logging.WARNING if release.leader == self._client.task_id else logging.INFO
        _log.log(level, "step %d will be tried again, as %s", rnd.step, self._abort_cause)
        if not release.departed:
            # A brief fault in the network must not use up all the retries in a moment.
            await self._runtime.offload(partial(time.sleep, self._pause))
            self._pause = min(self._pause * 2 or 0.05, 2.0, self._options.step_timeout / 2)

    async def _drain(self, at_most: float) -> None:
        if self._saver is not None:
            await self._runtime.offload(partial(self._saver.drain, at_most))
