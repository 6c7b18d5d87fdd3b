"""Asynchronous training with a parameter server: keys, and no barriers.

The server is an observer. It alone holds the weights, so it is not recoverable, and the job fails
if it dies. A worker that dies costs one gradient. Run each line in a terminal of its own:

coordsvc serve
COORDSVC_JOB=ps python examples/parameter_server.py server
coordsvc run -n 2 --address localhost --job ps -- python examples/parameter_server.py worker
"""

import argparse
import asyncio
from contextlib import suppress

import numpy as np
from toy_model import INITIAL_WEIGHTS, apply, gradient

import coordsvc_client

UPDATES = 300


async def server() -> None:
    async with coordsvc_client.connect(observer=True, recoverable=False) as client:
        weights, applied = INITIAL_WEIGHTS, 0
        while applied < UPDATES:
            await client.kv.set("weights", weights.tobytes(), overwrite=True)
            for key, update in (await client.kv.list("gradient/")).items():
                weights, applied = apply(weights, [update]), applied + 1
                await client.kv.delete(key)
            client.report({"updates": applied})
            await asyncio.sleep(0.002)
        await client.kv.set("stop", b"")
        await client.wait_finished()
        print("weights:", weights.round(3).tolist())


async def worker() -> None:
    async with coordsvc_client.connect() as client:
        while await client.kv.try_get("stop") is None:
            weights = np.frombuffer(await client.kv.get("weights"), np.float32)
            batch = await client.kv.increment("batches")
            loss, update = gradient(weights, batch, 0)
            # One slot a worker keeps the gradients fresh: if it is still full, drop this one.
            with suppress(coordsvc_client.KeyExists):
                await client.kv.set(f"gradient/{client.task_id}", update)
            client.report({"loss": loss}, step=batch)


if __name__ == "__main__":
    roles = {"server": server, "worker": worker}
    parser = argparse.ArgumentParser()
    parser.add_argument("role", choices=roles)
    with suppress(coordsvc_client.JobFinished):
        asyncio.run(roles[parser.parse_args().role]())
