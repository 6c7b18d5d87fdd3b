"""A job's workers as asyncio tasks, each with its own client, data port and ring."""

import asyncio
import time
from collections import Counter
from contextlib import suppress

import jax
import numpy as np

from coordsvc_client import InvalidRequest, connect
from coordsvc_client.jax import train
from tests.support.harness import PATIENCE


class Team:
    def __init__(self, coordinator, job, sizes):
        self.coordinator, self.job, self.sizes = coordinator, job, sizes
        self.clients = {}
        self._workers = []

    def start(self, task_id, state, step_fn, steps, **options):
        async def work():
            address = self.coordinator.address
            async with connect(address, job=self.job, task_id=task_id, **self.sizes) as client:
                self.clients[task_id] = client
                return await self.train(client, state, step_fn, steps, **options)

        self._workers.append(asyncio.create_task(work()))
        return self._workers[-1]

    train = staticmethod(train)

    def start_all(self, state, step_fn, steps, **options):
        ids = range(self.sizes["num_tasks"])
        return [self.start(each, state, step_fn, steps, **options) for each in ids]

    async def run(self, state, step_fn, steps, **options):
        """Every worker's final state."""
        return await asyncio.gather(*self.start_all(state, step_fn, steps, **options))

    async def status(self):
        return await asyncio.to_thread(self.coordinator.status, self.job)

    async def until_waiting(self, task_id, barrier="begin_loop"):
        async def there():
            status = await self.status()
            return (
                status and task_id in status.tasks and status.tasks[task_id].waiting_at == barrier
            )

        await until(there)

    async def stop(self):
        for worker in self._workers:
            worker.cancel()
        await asyncio.gather(*self._workers, return_exceptions=True)


async def until(probe):
    deadline = time.monotonic() + PATIENCE
    while not (await found if asyncio.iscoroutine(found := probe()) else found):
        assert time.monotonic() < deadline, "the condition never came true"
        await asyncio.sleep(0.005)


async def strike(job, lives, dice, per_second=40):
    size, fired = job.sizes["num_tasks"], Counter()
    while fired.total() < 30:
        await asyncio.sleep(dice.expovariate(per_second))
        fault = dice.choice(["kill", "drop out", "preempt"])
        for task_id in dice.sample(range(size), dice.choice([1, 1, 1, size])):
            if (client := job.clients.get(task_id)) is None:
                continue
            if fault == "kill":
                lives[task_id].cancel()
            elif fault == "preempt":
                client.notify_preemption()
            else:
                with suppress(InvalidRequest):  # That life has ended.
                    await client.drop_out()
            fired[fault] += 1


def task_of(step):
    return step.members[step.rank]


async def count_shards(state, step):
    """Its result depends on every shard of every step having been counted exactly once."""
    mine = sum((step.index + 1) * (shard + 1) for shard in step.shards(6))
    return (state * 31 + await step.sum(np.int64(mine))) % 1_000_003


ZERO = np.int64(0)


def counted(steps):
    state = 0
    for index in range(steps):
        state = (state * 31 + (index + 1) * 21) % 1_000_003
    return state


def bits(tree):
    def plain(leaf):
        if isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return str(leaf.dtype), plain(jax.random.key_data(leaf))
        if hasattr(leaf, "dtype"):
            weak = getattr(leaf, "weak_type", False)
            return type(leaf), leaf.dtype.name, leaf.shape, weak, np.asarray(leaf).tobytes()
        return repr(leaf)

    return [(jax.tree_util.keystr(at), plain(leaf)) for at, leaf in jax.tree.leaves_with_path(tree)]
