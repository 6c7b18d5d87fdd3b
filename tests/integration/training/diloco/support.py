"""A small problem, and DiLoCo's rule for it as one process would state it."""

import asyncio
from collections import defaultdict
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tests.integration.training.team import task_of

SHAPES = {"a": (20, 30), "b": (600,), "c": (3, 10, 20), "d": (600, 1)}
NAMES = list(SHAPES)


def first_params():
    return {name: np.full(shape, 0.5, np.float32) for name, shape in SHAPES.items()}


def first_state():
    """On the device, and each worker's own, since `descend` donates it."""
    params = jax.tree.map(jnp.array, first_params())
    return params, jax.tree.map(jnp.zeros_like, params)


def targets(batch):
    random = np.random.default_rng(batch)
    return {name: random.normal(size=shape).astype(np.float32) for name, shape in SHAPES.items()}


def momentum_step(params, velocity, target):
    velocity = {x: 0.5 * velocity[x] + params[x] - target[x] for x in params}
    return {x: params[x] - 0.1 * velocity[x] for x in params}, velocity


_donating = jax.jit(momentum_step, donate_argnums=(0, 1))


def descend(params, velocity, step):
    return _donating(params, velocity, targets(step.batch_index))


def nesterov(mean, trace, rate=0.7):
    trace = mean + 0.9 * trace
    return -rate * (mean + 0.9 * trace), trace


def by_the_rule(workers, steps, sync_every, fragments=1, delay=0, alpha=0.0, absent=None, rate=0.7):
    """`absent(worker, index)` says which steps a worker leaves out."""
    shared, window = first_params(), sync_every // fragments
    own = [first_params() for _ in range(workers)]
    velocity = [dict.fromkeys(SHAPES, 0) for _ in range(workers)]
    trace, work = dict.fromkeys(SHAPES, 0), np.zeros((fragments, workers))
    for index in range(steps):
        for at in (x for x in range(workers) if not (absent and absent(x, index))):
            target = targets(index * workers + at)
            own[at], velocity[at] = momentum_step(own[at], velocity[at], target)
            work[:, at] += 1
        fragment = index // window % fragments
        names = np.array_split(NAMES, fragments)[fragment]
        if (index + 1 + delay) % window == 0:
            deltas = {x: [shared[x] - each[x] for each in own] for x in names}
            means = {x: np.average(deltas[x], 0, work[fragment]) for x in names}
        if (index + 1) % window == 0:
            work[fragment] = 0
            for x in names:
                change, trace[x] = nesterov(means[x], trace[x], rate)
                shared[x] = shared[x] + change
                for each in own:
                    each[x] = (1 - alpha) * shared[x] + alpha * each[x]
    return shared


def distance(one, other):
    return max(np.abs(np.asarray(one[x], np.float64) - other[x]).max() for x in one)


class Call(NamedTuple):
    index: int
    batch: int
    members: tuple[int, ...]


class Program:
    """An `inner_fn` that records its calls, and can be held at the start of one."""

    def __init__(self, inner_fn=descend):
        self.calls, self.rehearsals = defaultdict(list), []
        self._inner_fn, self._holds = inner_fn, {}

    def hold(self, task, index):
        self._holds[task, index] = hold = Hold()
        return hold

    def indices(self, task):
        return [each.index for each in self.calls[task]]

    def batches(self):
        return [each.batch for calls in self.calls.values() for each in calls]

    async def __call__(self, params, local_state, step):
        task = task_of(step)
        if step.replaying:
            self.rehearsals.append(task)
        else:
            if hold := self._holds.pop((task, step.index), None):
                hold.reached.set()
                await hold.released.wait()
            self.calls[task].append(Call(step.index, step.batch_index, step.members))
        return self._inner_fn(params, local_state, step)


class Hold:
    def __init__(self):
        self.reached, self.released = asyncio.Event(), asyncio.Event()

    def release(self):
        self.released.set()


def start_all(job, inner_fn, steps, state=first_state, **options):
    tasks = range(job.sizes["num_tasks"])
    return [job.start(each, state(), inner_fn, steps, **options) for each in tasks]


async def run(job, inner_fn, steps, state=first_state, **options):
    return await asyncio.gather(*start_all(job, inner_fn, steps, state, **options))
