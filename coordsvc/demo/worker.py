"""One worker of the demo: the plain loop, and a commentary on what it sees."""

import asyncio
import os
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np

import coordsvc_client
from coordsvc import demo
from coordsvc.demo.model import Model, Vector
from coordsvc_client import Client, Release, Round

# This model takes milliseconds a step, and would be trained before a process could restart.
_PAUSE_WHILE_SHORT_HANDED = 0.2


class Checkpoints:
    def __init__(self, directory: Path, initial_state: Vector) -> None:
        self._directory = directory
        self._initial_state = initial_state

    def latest_step(self) -> int:
        return max((int(path.stem) for path in self._directory.glob("*.npy")), default=0)

    def restore(self, step: int) -> Vector:
        return np.load(self._directory / f"{step}.npy") if step else self._initial_state

    def save_once(self, state: Vector, step: int) -> None:
        draft = self._directory / f"{os.getpid()}.draft"
        with draft.open("wb") as file:
            np.save(file, state)
        # A link fails where a rename would replace: a frozen worker that wakes up changes nothing.
        with suppress(FileExistsError):
            os.link(draft, self._directory / f"{step}.npy")
        draft.unlink()


async def train(directory: Path) -> None:
    model = Model()
    checkpoints = Checkpoints(directory, model.initial_state)
    model.gradient(model.initial_state, 0, 0)  # Compiles before the others have to wait for it.
    async with coordsvc_client.connect() as client:
        await client.barrier("data_ready")
        async for rnd in client.loop(demo.STEPS, start=checkpoints.latest_step):
            with rnd:
                await _tell_of_rejoining(client, rnd)
                state = checkpoints.restore(rnd.step)
                loss, gradient = model.gradient(state, rnd.step, rnd.rank)
                await _set_the_pace(client, rnd)
                done = await client.barrier("end_loop", payload=gradient)
                state = model.apply(state, list(done.payloads.values()))
                checkpoints.save_once(state, rnd.step + 1)
                saved = await client.barrier("checkpoint")
                client.report({"loss": loss}, step=rnd.step)
                await _tell_of_step(client, rnd, done, saved, float(loss))
        accuracy = model.test_accuracy(checkpoints.restore(demo.STEPS))
        await client.kv.set(demo.ACCURACY, str(accuracy).encode(), overwrite=True)


async def _set_the_pace(client: Client, rnd: Round) -> None:
    if (client.task_id, client.incarnation, rnd.step) == (demo.VICTIM, 1, demo.KILL_STEP):
        await client.kv.set(demo.MID_STEP, b"")
        await asyncio.Event().wait()  # Holds still for the director's SIGKILL.
    if rnd.world_size < demo.WORKERS:
        await asyncio.sleep(_PAUSE_WHILE_SHORT_HANDED)


async def _tell_of_rejoining(client: Client, rnd: Round) -> None:
    if rnd.just_joined and rnd.number > 1:
        print(f"step {rnd.step}: rejoined at begin_loop, as incarnation {client.incarnation}")
        await client.kv.set(demo.REJOINED, b"%d" % rnd.step, overwrite=True)


async def _tell_of_step(
    client: Client, rnd: Round, done: Release, saved: Release, loss: float
) -> None:
    if demo.VICTIM in done.departed and demo.VICTIM in saved.departed:
        print(f"step {rnd.step}: passed end_loop and checkpoint without worker {demo.VICTIM}")
        await client.kv.set(demo.PASSED_WITHOUT, b"%d" % rnd.step, overwrite=True)
    elif rnd.rank == 0 and rnd.step % (30 if rnd.world_size == demo.WORKERS else 4) == 0:
        slowed = "" if rnd.world_size == demo.WORKERS else " (slowed down, to be watched)"
        print(f"step {rnd.step}: loss {loss:.3f}, with workers {rnd.members}{slowed}")


if __name__ == "__main__":
    try:
        asyncio.run(train(Path(sys.argv[1])))
    except coordsvc_client.JobFinished:
        print("the others have finished the job")
    except KeyboardInterrupt:
        sys.exit(130)
