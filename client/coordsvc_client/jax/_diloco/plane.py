"""The data plane of `train_diloco`: a member's own work, and what it makes of the state."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from coordsvc_client import Client, InvalidRequest
from coordsvc_client.jax._arrays.leaves import HostArray
from coordsvc_client.jax._arrays.snapshot import Snapshot
from coordsvc_client.jax._diloco.averaging import Average, Averaging
from coordsvc_client.jax._diloco.codecs import CODECS
from coordsvc_client.jax._diloco.fragments import Rows
from coordsvc_client.jax._diloco.model import Model
from coordsvc_client.jax._diloco.options import DilocoOptions
from coordsvc_client.jax._diloco.parking import Outline, Parked
from coordsvc_client.jax._diloco.ring import Delta, Total
from coordsvc_client.jax._diloco.windows import AwaitAverage, RunInner, TakeDelta
from coordsvc_client.jax._executor import Executor
from coordsvc_client.jax._lockstep import events as on
from coordsvc_client.jax._lockstep.plane import Plane, TakeSnapshot
from coordsvc_client.jax._mesh.departures import News
from coordsvc_client.jax._mesh.links import WaitLimit
from coordsvc_client.jax._mesh.port import Endpoint
from coordsvc_client.jax._mesh.records import Record, Sum

CallInnerFn = Callable[[Any, Any, RunInner, tuple[int, ...], bool], Awaitable[Any]]
"""Takes the parameters, the local state, the move, the members, and whether it is a rehearsal."""

_REHEARSALS = 2  # The second compiles again if the first has changed where the arrays lie.


class WindowPlane(Plane):
    def __init__(
        self,
        client: Client,
        host: str,
        model: Model,
        first: Snapshot,
        own: Snapshot,
        inner_fn: CallInnerFn,
        options: DilocoOptions,
        executor: Executor,
    ) -> None:
        self._state = first
        super().__init__(client, host, first, executor, self._traffic, options.stride)
        self._model, self._inner_fn, self._options = model, inner_fn, options
        self._codec = CODECS[options.compress]
        self._is_compiled = False
        self._given: Snapshot | None = own
        """The program's arrays, while they equal the state's. If they were not trained on, and so
        donated, the program's references would keep them alive."""
        self._own: Snapshot | None = None
        """None stands for the global parameters."""
        self._residuals: dict[int, HostArray] = {}
        self._delta: Delta | None = None
        self._averaging: Averaging | None = None
        self._began = 0.0
        self._stepped: Snapshot | None = None
        """What members have in common after this attempt's outer step."""
        self._next_residual: HostArray | None = None

    @property
    def state(self) -> Snapshot:
        return self._state

    @state.setter
    def state(self, state: Snapshot) -> None:
        """For one that is not this member's own doing, such as a copy."""
        if state is self._state:
            return
        self._given = None
        self.discard_own_work()
        if isinstance(state, Parked):
            self.is_lent, self._state = True, state.outline
            state = self._model.on_devices(state)
        self.is_lent, self._state = False, state

    @property
    def next_batch(self) -> int:
        return self._model.next_batch(self._state)

    def discard_own_work(self) -> None:
        self._own, self._residuals, self._delta = None, {}, None

    def offer_state(self, snapshot: TakeSnapshot) -> None:
        rnd = self.round
        assert self._offer is not None
        if not rnd.joined or len(rnd.members) == 1:
            return
        common = self._in_common(self._state)
        if self._job_starts:
            self._offer.give(common)
            return
        # Or the local state with which members resume would depend on when they asked for it.
        taken = snapshot() if rnd.cold else None
        self._offer.give_on_demand(lambda: taken or snapshot(), common)

    # An attempt at a window

    async def begin_attempt(self, timeout: float, news: News) -> None:
        await self._trim_after_joins()
        if self._own is None:
            self._own = await self._fresh_own()
        self._began = self._executor.now()
        self._averaging = Averaging(self.round, self._ring_links(), self._codec, timeout, news)
        if self._delta is not None:
            self._averaging.give(self._delta)

    def failure(self) -> on.StepFailed | None:
        assert self._averaging is not None
        return self._averaging.failure(self._executor.now() - self._began)

    def serve_joiners(self, snapshot: TakeSnapshot) -> None:
        self._feed.begin_attempt(snapshot)
        if self._offer is not None:
            self._offer.meet_demand()

    async def run_inner(
        self, move: RunInner, allow_donation: Callable[[], Awaitable[None]]
    ) -> None:
        assert self._own is not None
        await self._begin_outer_step()
        self.is_lent = self._is_compiled = True
        await allow_donation()
        self._own = await self._step(self._own, move, self.round.members, is_rehearsal=False)
        self._state = self._model.with_local_state(self._state, self._own)
        self.is_lent = False

    async def take_delta(self, move: TakeDelta) -> None:
        assert self._own is not None
        assert self._averaging is not None
        take = partial(self._model.delta, self._state, self._own, move.fragment)
        residual = self._residuals.get(move.fragment)
        self._delta = Delta(Rows(await self._executor.offload(take)), move.weight, residual)
        self._averaging.give(self._delta)

    async def await_average(self, move: AwaitAverage) -> bool:
        """False if it has failed."""
        assert self._averaging is not None
        with self._tracer.waiting("window's average"):
            await self._executor.wait(self._averaging.result)
        average: Average | None = self._averaging.result.result()
        if average is None:
            return False
        await self._begin_outer_step()
        assert self._stepped is not None
        proposed = self._model.with_common(self._state, self._stepped)
        await self._executor.offload(partial(jax.block_until_ready, proposed.values))
        self._proposed = self._moved_on(proposed, move.next_batch)
        self._next_residual = None if average.mean is None else average.residual
        numbers = np.array([average.total.weight, move.next_batch], np.int64)
        self._sums = [Sum(b"", [numbers, average.total.encoded.reshape(-1)])]
        return True

    def end_attempt(self) -> None:
        if self._averaging is not None:
            self._averaging.close()
        self._averaging = self._stepped = None

    async def adopt(self) -> None:
        assert self._proposed is not None
        assert self._own is not None
        fragment = self._options.fragment_at(self._state.step)
        if self._next_residual is not None:
            self._residuals[fragment] = self._next_residual
        self._state, self._delta, self._next_residual = self._proposed, None, None
        self.end_round()
        merge = partial(self._model.merged, self._state, self._own, fragment)
        self._own = await self._executor.offload(merge)

    # Joining

    async def rehearse(self, members: tuple[int, ...], rank: int) -> None:
        """It compiles all that a window needs, in no more device memory than a member has."""
        if self._is_compiled:
            return
        self.is_lent = self._is_compiled = True
        model, offload = self._model, self._executor.offload
        local_state = await offload(lambda: Parked.copy_of(model.local_state(self._state)))
        self.discard_own_work()
        own = await self._fresh_own()
        for _ in range(_REHEARSALS):
            move = RunInner(self._state.step, self.next_batch, waits=True)
            own = await self._step(own, move, members, is_rehearsal=True)
            self._state = model.with_local_state(self._state, own)
        await offload(partial(self._rehearse_outer_steps, own))
        del own
        self._state = model.with_local_state(self._state, local_state.outline)
        restored = await offload(partial(model.on_devices, local_state))
        self._state, self.is_lent = model.with_local_state(self._state, restored), False
        await self.take_digests()

    def _rehearse_outer_steps(self, own: Snapshot) -> None:
        model, state = self._model, self._state
        for fragment in range(self._options.fragments):
            rows = Rows(model.delta(state, own, fragment))
            mean = rows.read(slice(0, len(rows)))
            jax.block_until_ready(model.outer_step(state, fragment, mean).values)
            jax.block_until_ready(model.merged(state, own, fragment).values)

    async def _replay(
        self, record: Record, compiles: bool, allow_donation: Callable[[], Awaitable[None]]
    ) -> str | None:
        [(_, (numbers, encoded))] = record.sums
        weight, next_batch = map(int, numbers)
        total = Total(weight, encoded.reshape(-1, self._codec.row_bytes))

        def replay() -> Snapshot:
            stepped = self._outer_step(total.mean(self._codec) if weight else None)
            jax.block_until_ready(stepped.values)
            return self._moved_on(stepped, next_batch)

        self.state = await self._executor.offload(replay)
        return None

    @property
    def _job_starts(self) -> bool:
        """Then each member keeps its own local state, and most often all have the same model."""
        return self.round.cold and not self.round.step

    def _copy_from(self, provider: Endpoint, like: Snapshot, limit: WaitLimit) -> Snapshot:
        if not self._job_starts:
            return super()._copy_from(provider, like, limit)
        if not self._compare_with(provider, limit).differing and not self._state.step:
            return self._state
        common = super()._copy_from(provider, self._in_common(self._state), limit)
        return replace(self._model.with_common(self._state, common), step=0)

    def _to_replace(self) -> Snapshot:
        return Outline.around(self._state)

    async def _fresh_own(self) -> Snapshot:
        given, self._given = self._given, None
        return given or await self._executor.offload(partial(self._model.own_from, self._state))

    def _in_common(self, state: Snapshot) -> Snapshot:
        return self._model.in_common(state)

    def _traffic(self) -> int | None:
        return averaging.traffic() if (averaging := self._averaging) else None

    async def _begin_outer_step(self) -> None:
        """As soon as the mean is there, so that its way to the devices overlaps an inner step."""
        assert self._averaging is not None
        result = self._averaging.result
        if self._stepped is None and result.done() and (average := result.result()):
            stepped = await self._executor.offload(partial(self._outer_step, average.mean))
            self._stepped = self._in_common(stepped)

    def _outer_step(self, mean: HostArray | None) -> Snapshot:
        state, fragment = self._state, self._options.fragment_at(self._state.step)
        return state if mean is None else self._model.outer_step(state, fragment, mean)

    def _moved_on(self, state: Snapshot, next_batch: int) -> Snapshot:
        return self._model.moved_on(state, self._options.after(state.step), next_batch)

    async def _step(
        self, own: Snapshot, move: RunInner, members: tuple[int, ...], *, is_rehearsal: bool
    ) -> Snapshot:
        lent = own.lend()
        match await self._inner_fn(
            lent["params"], lent["local_state"], move, members, is_rehearsal
        ):
            case tuple((params, local_state)) | list((params, local_state)):
                new = own.succeeded_by({"local_state": local_state, "params": params}, "inner_fn")
            case other:
                several = isinstance(other, tuple | list)
                raise InvalidRequest(
                    "inner_fn must return (params, local_state), and returned "
                    f"{f'{len(other)} values' if several else f'a {type(other).__name__}'}; "
                    "give metrics to client.report"
                )
        self._model.check_step(self._state, new)
        # Each step that is queued and donates nothing holds memory for its results.
        awaited = new.values if move.waits else [*filter(_is_alive, own.values)]
        await self._executor.offload(partial(jax.block_until_ready, awaited))
        return new


def _is_alive(value: Any) -> bool:
    return isinstance(value, jax.Array) and not value.is_deleted()
