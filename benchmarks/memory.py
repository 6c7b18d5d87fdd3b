"""The coordinator's resident memory and its store's size, over many rounds and restarts.

python benchmarks/memory.py [ROUNDS [RESTARTS]]

One task runs every round, at a barrier with a new name each time. A second joins, runs some rounds
and vanishes without a word, again and again. Both are real clients, in this process.
"""

import asyncio
import re
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from statistics import median

import coordsvc_client

ROUNDS = int(sys.argv[1]) if sys.argv[1:] else 100_000
RESTARTS = int(sys.argv[2]) if sys.argv[2:] else ROUNDS // 10
PARTS = 10


async def step(client):
    rnd = await client.begin_loop()
    with rnd:
        await client.barrier(f"end of round {rnd.number}", payload=bytes(100))
        client.report({"loss": 1.0}, step=rnd.step)
    return rnd.number


async def restart_again_and_again(address, seen):
    replaced = None
    while True:
        connection = coordsvc_client.connect(address, job="job", task_id=1, num_tasks=2)
        client = await connection.__aenter__()
        if replaced is not None:
            with suppress(coordsvc_client.Superseded):
                await replaced.__aexit__(None, None, None)
        replaced, seen["restarts"] = connection, client.incarnation - 1
        while await step(client) < client.incarnation * ROUNDS / RESTARTS:
            pass


async def measure(address, sizes):
    seen, samples, number = {"restarts": 0}, [], 0
    second = asyncio.create_task(restart_again_and_again(address, seen))
    async with coordsvc_client.connect(address, job="job", task_id=0, num_tasks=2) as client:
        print(f"{'rounds':>8} {'restarts':>9} {'resident MiB':>13} {'store KiB':>10}")
        while number < ROUNDS or seen["restarts"] < RESTARTS:
            if (number := await step(client)) % (ROUNDS // PARTS) == 0:
                resident, stored = sizes()
                samples.append(resident)
                print(f"{number:8} {seen['restarts']:9} {resident / 2**20:13.1f} {stored >> 10:10}")
        second.cancel()
    print(f"{number} rounds and {seen['restarts']} restarts")
    print(f"last sample over the first: {samples[-1] / samples[0]:.3f}")
    print(f"largest over the median: {max(samples) / median(samples):.3f}")


def main(directory):
    flags = ["--listen=127.0.0.1:0", f"--store=sqlite:{directory / 'store.db'}"]
    with (log := directory / "log").open("w") as file:
        server = subprocess.Popen([sys.executable, "-m", "coordsvc", "serve", *flags], stderr=file)

    def sizes():
        resident = re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{server.pid}/status").read_text())
        return int(resident[1]) << 10, sum(each.stat().st_size for each in directory.glob("store*"))

    try:
        while not (found := re.search(r"listening on (\S+)\n", log.read_text())):
            with suppress(subprocess.TimeoutExpired):
                sys.exit(f"the coordinator exited with {server.wait(0.1)}: {log.read_text()}")
        asyncio.run(measure(found[1], sizes))
    finally:
        server.kill()
        server.wait()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
