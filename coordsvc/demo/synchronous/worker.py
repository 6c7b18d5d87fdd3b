"""One worker of the demo: a step function, and a commentary on what it sees."""

import asyncio
import sys

import coordsvc_client
from coordsvc.demo import synchronous as demo
from coordsvc.demo.reports import digest, tell
from coordsvc.demo.synchronous.model import Model, State, update
from coordsvc_client import Client
from coordsvc_client.jax import Step, train

# This model takes milliseconds a step, and would be trained before a process could restart.
_PAUSE = 0.02
_PAUSE_WHILE_SHORT_HANDED = 0.2


async def work() -> None:
    model = Model()

    async def step_fn(state: State, step: Step) -> State:
        await commentator.on_step(step)
        tally, shards = model.empty_tally, step.shards(demo.SHARDS)
        for shard in shards:
            tally = model.add_shard(tally, state, step.index, shard, step.key(shard))
        await _set_the_pace(client, step)
        loss, gradient = await step.sum(tally)
        if not step.replaying:
            client.report({"loss": loss, "from": shards.start, "to": shards.stop}, step=step.index)
        next_state: State = update(state, gradient)
        return next_state

    async with coordsvc_client.connect() as client:
        commentator = _Commentator(client)
        state = await train(client, model.initial_state, step_fn, demo.STEPS, join="background")
        await tell(client, f"{demo.WEIGHTS}{client.task_id}", digest(state))
        await tell(client, demo.ACCURACY, model.test_accuracy(state))


async def _set_the_pace(client: Client, step: Step) -> None:
    if step.replaying:
        return
    if (client.task_id, client.incarnation, step.index) == (demo.VICTIM, 1, demo.KILL_STEP):
        await client.kv.set(demo.MID_STEP, b"")
        await asyncio.Event().wait()  # Holds still for the director's SIGKILL.
    await asyncio.sleep(_PAUSE if step.world_size == demo.WORKERS else _PAUSE_WHILE_SHORT_HANDED)


class _Commentator:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._last_step: int | None = None
        self._replayed = 0

    async def on_step(self, step: Step) -> None:
        if step.replaying:
            self._replayed += 1
            return
        last, self._last_step = self._last_step, step.index
        if last is None and step.index:
            print(
                f"step {step.index}: rejoined at begin_loop, as incarnation "
                f"{self._client.incarnation}, with a peer's weights and {self._replayed} "
                "steps replayed in the background"
            )
            await tell(self._client, demo.REJOINED, step.index)
        elif last == step.index and step.rank == 0 and demo.VICTIM not in step.members:
            print(f"step {step.index}: running it again, on workers {step.members}")
            await tell(self._client, demo.RAN_WITHOUT, step.index)


if __name__ == "__main__":
    try:
        asyncio.run(work())
    except coordsvc_client.JobFinished:
        print("the others have finished the job")
    except KeyboardInterrupt:
        sys.exit(130)
