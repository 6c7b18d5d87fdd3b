"""The coordinator's resident memory and its store's size, over many rounds and restarts.

One task runs every round, at a barrier with a new name each time. A second joins, runs some rounds
and vanishes without a word, again and again. Both are real clients, in this process.
"""

import asyncio
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from statistics import median

import coordsvc_client
from benchmarks.arguments import count, parser_for
from benchmarks.processes import Processes
from coordsvc.background import alongside

PARTS = 10


async def step(client: coordsvc_client.Client) -> int:
    rnd = await client.begin_loop()
    with rnd:
        await client.barrier(f"end of round {rnd.number}", payload=bytes(100))
        client.report({"loss": 1.0}, step=rnd.step)
    return rnd.number


async def restart_again_and_again(address: str, rounds_apart: float, seen: dict[str, int]) -> None:
    replaced = None
    while True:
        connection = coordsvc_client.connect(address, job="job", task_id=1, num_tasks=2)
        client = await connection.__aenter__()
        if replaced is not None:
            with suppress(coordsvc_client.Superseded):
                await replaced.__aexit__(None, None, None)
        replaced, seen["restarts"] = connection, client.incarnation - 1
        while await step(client) < client.incarnation * rounds_apart:
            pass


async def measure(
    address: str, rounds: int, restarts: int, sizes: Callable[[], tuple[int, int]]
) -> None:
    seen, samples, number = {"restarts": 0}, [], 0
    async with (
        alongside(restart_again_and_again(address, rounds / restarts, seen)),
        coordsvc_client.connect(address, job="job", task_id=0, num_tasks=2) as client,
    ):
        print(f"{'rounds':>8} {'restarts':>9} {'resident MiB':>13} {'store KiB':>10}")
        while number < rounds or seen["restarts"] < restarts:
            if (number := await step(client)) % max(rounds // PARTS, 1) == 0:
                resident, stored = sizes()
                samples.append(resident)
                print(f"{number:8} {seen['restarts']:9} {resident / 2**20:13.1f} {stored >> 10:10}")
    print(f"{number} rounds and {seen['restarts']} restarts")
    print(f"last sample over the first: {samples[-1] / samples[0]:.3f}")
    print(f"largest over the median: {max(samples) / median(samples):.3f}")


def main() -> None:
    parser = parser_for("python -m benchmarks.memory", __doc__)
    parser.add_argument("rounds", type=count, nargs="?", default=100_000, help="(default: 100000)")
    parser.add_argument("restarts", type=count, nargs="?", help="(default: one in ten rounds)")
    arguments = parser.parse_args()
    restarts = arguments.restarts or max(arguments.rounds // 10, 1)
    with tempfile.TemporaryDirectory() as directory, Processes(60) as processes:
        server = processes.serve(store=f"sqlite:{directory}/store.db")

        def sizes() -> tuple[int, int]:
            return server.resident_bytes(), sum(x.stat().st_size for x in Path(directory).iterdir())

        asyncio.run(measure(server.address(), arguments.rounds, restarts, sizes))


if __name__ == "__main__":
    main()
