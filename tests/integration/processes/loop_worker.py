"""The plain loop: loop_worker.py DIRECTORY STEPS [SECONDS A STEP]

A state is the list of the steps applied to it, so a skipped or doubled step shows. Between
barriers a test cannot hold it, so it stalls at the point that STALL names until there is a file
called "go".
"""

import asyncio
import json
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

import coordsvc_client

DIRECTORY, STEPS = Path(sys.argv[1]), int(sys.argv[2])
SECONDS = float(sys.argv[3]) if sys.argv[3:] else 0.0


def latest_step():
    return max((int(path.stem) for path in DIRECTORY.glob("*.state")), default=0)


def restore(step):
    return json.loads((DIRECTORY / f"{step}.state").read_text()) if step else []


def save_once(state, step):
    draft = DIRECTORY / f"{os.getpid()}.draft"
    draft.write_text(json.dumps(state))
    stall(f"saving step {step - 1}")
    with suppress(FileExistsError):
        os.link(draft, DIRECTORY / f"{step}.state")
    draft.unlink()


def stall(point):
    if point == os.environ.get("STALL"):
        print("stalled")
        while not (DIRECTORY / "go").exists():
            time.sleep(0.01)


async def main():
    async with coordsvc_client.connect(preemption_signal="SIGTERM") as client:
        await client.barrier("data_ready")
        async for rnd in client.loop(STEPS, start=latest_step):
            with rnd:
                state = restore(rnd.step)
                assert state == list(range(rnd.step))
                await asyncio.sleep(SECONDS)
                done = await client.barrier("end_loop", payload=b"%d" % rnd.step)
                save_once([*state, *map(int, set(done.payloads.values()))], rnd.step + 1)
                await client.barrier("checkpoint")
    stall("after leaving")


if __name__ == "__main__":
    try:
        asyncio.run(main())
    except coordsvc_client.JobFinished:
        print("finished by the others")
    except coordsvc_client.Superseded:
        sys.exit("superseded")
    except coordsvc_client.Preempted:
        sys.exit("preempted")
