"""The driver of `train`, whose machine may vote from inside `step_fn`."""

from coordsvc_client.jax._data_parallel.data_plane import DataPlane
from coordsvc_client.jax._lockstep import effects as do
from coordsvc_client.jax._lockstep import events as on
from coordsvc_client.jax._lockstep.driver import Driver


class StepDriver(Driver):
    _plane: DataPlane

    async def _run_step(self, timeout: float) -> on.Event:
        news, snapshot = self._watch.news, self._sharing.snapshot
        return await self._plane.run_step(timeout, news, self._commit, snapshot)

    async def _commit(self, ready: on.StepReady) -> str | None:
        """Inside `step_fn`. Says why the step is aborted, or makes the state safe to donate."""
        request = await self._tell(ready)
        while not isinstance(request, do.ResumeStep):
            request = await self._tell(await self._outcome_of(request))
        if request.abort_cause is None:
            self._plane.end_round()
            await self._allow_donation()
        return request.abort_cause
