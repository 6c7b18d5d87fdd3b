"""The plain loop, with a trap door at every point of it, and a record of every call.

A state is the list of the steps applied to it, so a skipped or doubled step shows.
"""

import asyncio
import json
import os
import pickle
import sys
import time
from contextlib import suppress
from pathlib import Path

import coordsvc_client
from coordsvc.chaos.recorder import Recorder

DIRECTORY = Path(os.environ["DIRECTORY"])
STEPS = int(os.environ["STEPS"])
POINT = os.environ.get("POINT", "")
SIGNAL = int(os.environ.get("SIGNAL", "0"))
"""Given to the victim alone."""
FAULT_STEP, REJOIN_STEP = 2, 5


def latest_step():
    return max((int(path.stem) for path in DIRECTORY.glob("*.state")), default=0)


def restore(step):
    return json.loads((DIRECTORY / f"{step}.state").read_text()) if step else []


def save_once(state, step):
    draft = DIRECTORY / f"{os.getpid()}.draft"
    draft.write_text(json.dumps(state))
    reach("in the middle of its save", step - 1)
    with suppress(FileExistsError):
        os.link(draft, DIRECTORY / f"{step}.state")
    draft.unlink()


def reach(point, step=FAULT_STEP):
    global SIGNAL
    if SIGNAL and (point, step) == (POINT, FAULT_STEP):
        number, SIGNAL = SIGNAL, 0
        print("fault", point, flush=True)
        os.kill(os.getpid(), number)


async def wait_at(client, name, step, call):
    """If this wait is the point of the fault, the peers stay away until it has struck."""
    point = f"waiting at {name}"
    if (point, step) != (POINT, FAULT_STEP):
        return await call
    if not SIGNAL:
        await client.kv.get("struck")
        return await call
    waiting = asyncio.ensure_future(call)
    while (await client.status()).tasks[client.task_id].waiting_at != name:
        pass
    reach(point)
    return await waiting


async def train(client):
    reach("before set-up")
    await wait_at(client, "data_ready", FAULT_STEP, client.barrier("data_ready"))
    reach("after set-up")
    rounds, step = client.loop(STEPS, start=latest_step), -1
    while rnd := await wait_at(client, "begin_loop", step + 1, anext(rounds, None)):
        step = rnd.step
        with rnd:
            state = restore(step)
            reach("in mid-step", step)
            if POINT and step == REJOIN_STEP:
                await client.kv.get("back")
            # However slow the faults are in coming, the job must not end before them.
            may_end = step < STEPS - 1 or await client.kv.try_get("back") is not None
            arrival = client.barrier("end_loop", ok=may_end, payload=b"%d" % step)
            done = await wait_at(client, "end_loop", step, arrival)
            if done.objected:
                rnd.retry()
                continue
            reach("after end_loop", step)
            save_once([*state, *map(int, set(done.payloads.values()))], step + 1)
            reach("after its save", step)
            await wait_at(client, "checkpoint", step, client.barrier("checkpoint"))
            reach("after checkpoint", step)
    reach("after the loop")


async def main():
    with (DIRECTORY / f"{os.getpid()}.history").open("ab", buffering=0) as history:
        async with coordsvc_client.connect() as client:
            Recorder(client, time.monotonic, lambda each: history.write(pickle.dumps(each)))
            await train(client)
    reach("after leaving")


if __name__ == "__main__":
    try:
        asyncio.run(main())
    except coordsvc_client.JobFinished:
        print("finished by the others")
    except coordsvc_client.Superseded:
        sys.exit("superseded")
