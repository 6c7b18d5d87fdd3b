"""A job that trains until its test says stop, so that no test depends on a joiner's speed."""

import asyncio
from typing import NamedTuple

from tests.integration.training.team import ZERO, count_shards, task_of, until


class Call(NamedTuple):
    worker: int
    index: int
    replaying: bool
    members: tuple[int, ...]
    task: int
    """At `step.rank`."""
    shards: range


class Running:
    """`before(worker, step)` is awaited at the start of each call of the step function."""

    def __init__(self, job, step_fn=count_shards, state=lambda: ZERO, **options):
        self.job, self.workers, self.calls = job, {}, []
        self.step, self.stopping, self.shards = 0, False, 6
        self.before = None
        self._step_fn, self._state = step_fn, state
        self._options = {"join": "background", **options}

    def start(self, *task_ids, **options):
        for each in task_ids:
            self.workers[each] = self.job.start(
                each, self._state(), self._step_fn_of(each), None, **self._options | options
            )

    async def begin(self, *task_ids):
        self.start(*task_ids)
        await self.steps_pass(2)

    async def steps_pass(self, count):
        goal = self.step + count
        await self.until(lambda: self.step >= goal)

    async def until(self, probe):
        def probing():
            for each in self.workers.values():
                if each.done() and not each.cancelled():
                    each.result()
            return probe()

        await until(probing)

    async def admitted(self, *task_ids):
        """Each has made a step as a member, since this call."""
        since = len(self.calls)

        def has_trained(task_id):
            own = (x for x in self.calls[since:] if x.worker == task_id and not x.replaying)
            return len({each.index for each in own}) > 1

        await self.until(lambda: all(map(has_trained, task_ids)))

    async def kill(self, task_id):
        self.workers[task_id].cancel()
        await asyncio.wait([self.workers.pop(task_id)])

    async def finish(self):
        """Every worker's final state."""
        self.stopping = True
        return await asyncio.gather(*self.workers.values())

    @property
    def steps(self):
        return self.step + 1

    def replays(self, task_id):
        return [each for each in self.calls if each.worker == task_id and each.replaying]

    def _step_fn_of(self, worker):
        async def step_fn(state, step):
            shards = step.shards(self.shards)
            self.calls.append(
                Call(worker, step.index, step.replaying, step.members, task_of(step), shards)
            )
            if self.before:
                await self.before(worker, step)
            if not step.replaying:
                self.step = step.index
                await asyncio.sleep(0.01)
            if self.stopping:
                step.stop()
            return await self._step_fn(state, step)

        return step_fn
