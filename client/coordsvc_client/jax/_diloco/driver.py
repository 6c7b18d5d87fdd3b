"""The driver of `train_diloco`: it runs the shared rounds, and in each the moves of a window."""

from dataclasses import replace

from coordsvc_client import Client
from coordsvc_client.jax._checkpoint.saver import Saver
from coordsvc_client.jax._diloco.options import DilocoOptions
from coordsvc_client.jax._diloco.plane import WindowPlane
from coordsvc_client.jax._diloco.windows import AwaitAverage, RunInner, TakeDelta, Windows
from coordsvc_client.jax._executor import Executor
from coordsvc_client.jax._lockstep import effects as do
from coordsvc_client.jax._lockstep import events as on
from coordsvc_client.jax._lockstep.ballots import Card
from coordsvc_client.jax._lockstep.driver import Driver
from coordsvc_client.jax._mesh.departures import News

# A window may outlast a preemption notice, so it gets only this long to end by itself.
_SECONDS_AFTER_A_NOTICE = 5.0


class WindowDriver(Driver):
    _plane: WindowPlane
    _options: DilocoOptions

    def __init__(
        self,
        client: Client,
        options: DilocoOptions,
        executor: Executor,
        plane: WindowPlane,
        saver: Saver | None,
    ) -> None:
        super().__init__(client, options, executor, plane, saver)
        assert client.task_id is not None
        self._windows = Windows(client.task_id, options)

    async def _run_step(self, timeout: float) -> on.Event:
        plane, windows = self._plane, self._windows
        windows.begin(plane.next_batch)
        await plane.begin_attempt(timeout, self._reasons_to_break_off())
        try:
            while (failure := plane.failure()) is None:
                plane.serve_joiners(self._sharing.snapshot)
                match move := windows.next(began := self._now()):
                    case RunInner():
                        await plane.run_inner(move, self._allow_donation)
                        windows.on_step(move, self._now() - began)
                    case TakeDelta():
                        await plane.take_delta(move)
                    case AwaitAverage():
                        if await plane.await_average(move):
                            seconds = windows.step_seconds or 0.0
                            return on.StepFinished(on.StepReady(False, ()), seconds)
            return failure
        finally:
            plane.end_attempt()

    async def _tell(self, event: on.Event) -> do.Request:
        if self._windows.observe(event, self._now()):
            self._plane.discard_own_work()
        return await super()._tell(event)

    async def _outcome_of(self, request: do.Request) -> on.Event:
        if isinstance(request, do.ExchangeCards):
            card = replace(request.card or Card(), progress=self._windows.progress)
            request = replace(request, card=card)
        elif isinstance(request, do.Vote) and self._options.pace == "adaptive":
            ballot = replace(request.ballot, step_seconds=self._windows.step_seconds)
            request = replace(request, ballot=ballot)
        return await super()._outcome_of(request)

    async def _obey(self, order: do.Order) -> None:
        if isinstance(order, do.Adopt):
            self._windows.on_commit()
        # A long window in a large job may see many deaths, and is none the worse for them.
        if not (isinstance(order, do.CountRetry) and self._windows.has_advanced):
            await super()._obey(order)

    def _reasons_to_break_off(self) -> News:
        departures, noticed = self._watch.news, None

        def news() -> str | None:
            nonlocal noticed
            if self._client.preemption_notice is not None:
                noticed = noticed or self._executor.now()
                if self._executor.now() - noticed > _SECONDS_AFTER_A_NOTICE:
                    return "it has a preemption notice"
            return departures()

        return news
