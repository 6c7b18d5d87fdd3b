"""`train` in groups: the real driver of a group's process, with its mates on virtual time.

Each process holds the same integer, and sums it with its counterparts.
"""

from concurrent.futures import Future

from coordsvc_client import CoordinationError
from coordsvc_client.jax._data_parallel.groups import agreement
from coordsvc_client.jax._data_parallel.groups.driver import GroupDriver
from coordsvc_client.jax._errors import MateGone
from coordsvc_client.jax._group.tally import Tally
from coordsvc_client.jax._lockstep import events as on
from tests.simulation.training.plane import Plane
from tests.simulation.training.run import TrainingRun

_LATENCY = 0.02


class Runtime:
    """One start of a group. When a process of it ends, so do the others."""

    def __init__(self, run):
        self.run, self.mates, self.tally = run, {}, Tally(run.group_size)
        self.awaited, self.is_over = {}, False

    def answer(self, topic, answers):
        for rank, words in answers.items():
            future = self.awaited.pop((topic, rank))
            self.mates[rank].later(lambda future=future, words=words: future.set_result(words))

    def end(self, *, ends_the_rest):
        self.is_over = True
        while self.awaited:
            (_, rank), future = self.awaited.popitem()
            self.mates[rank].later(lambda future=future: future.set_exception(MateGone()))
        for worker in [each.worker for each in self.mates.values()] * ends_the_rest:
            self.run.cluster.clock.after(1, lambda x=worker: x.alive and self.run.end(x, True))


class Mates:
    def __init__(self, worker, runtime, rank):
        self.worker, self.runtime, self.rank = worker, runtime, rank
        runtime.mates[rank] = self

    def later(self, action):
        self.worker.after(_LATENCY * self.worker.cluster.random.random(), action)

    def give(self, topic, word):
        if self.runtime.is_over:
            raise MateGone
        self.runtime.awaited[topic, self.rank] = future = Future()
        self.runtime.answer(topic, self.runtime.tally.give(topic, self.rank, word))
        return future

    def withdraw(self, topic):
        if not self.runtime.is_over:
            self.runtime.run.fired["a word is withdrawn"] += 1
            self.runtime.answer(topic, self.runtime.tally.withdraw(topic, self.rank))


class GroupPlane(Plane):
    def __init__(self, worker, run, mates, executor):
        super().__init__(worker, run.network, run)
        self._mates, self._executor, self._received = mates, executor, None

    async def copy(self, provider, timeout, news):
        before = self.state
        event = await super().copy(provider, timeout, news)
        self._received, self.state = self.state, before
        return event

    async def settle_copy(self, *, keep):
        self.state = self._received if keep else self.state

    async def run_step(self, timeout, news, vote, snapshot):
        """All that begin a step have the same one before them, and commit only if all can."""
        mine = (self.round.number, self.state.step, self.state.tree())
        if any(each != mine for each in await self._agree("start", mine)):
            raise AssertionError(f"the mates of task {self.task_id} differ from its {mine}")
        ended = []

        async def vote_together(ready):
            ended.append(True)
            problem = next(filter(None, await self._agree("end", None)), None)
            return problem or await vote(ready)

        event = await super().run_step(timeout, news, vote_together, snapshot)
        if not ended:
            await self._agree("end", event.reason if isinstance(event, on.StepFailed) else None)
        return event

    async def _agree(self, place, detail):
        await self._executor.wait(words := self._mates.give(agreement.TOPIC, (place, detail)))
        return agreement.same_place([each[:2] for each in words.result()])


class GroupRun(TrainingRun):
    def __init__(self, seed):
        super().__init__(seed)
        self.group_size = size = self.random.choice([2, 2, 3])
        groups = self.random.randint(1, 3)
        self.num_tasks, self.min_tasks = groups * size, self.random.randint(1, groups) * size
        self.join, self.layouts = self.random.choice(["blocking", "background"]), {}
        self._forming, self._mates = {}, {}

    async def main(self, worker):
        group, rank = divmod(worker.task_id, self.group_size)
        runtime = self._forming.get(group)
        if runtime is None or runtime.is_over or rank in runtime.mates:
            if runtime is not None and not runtime.is_over:
                runtime.end(ends_the_rest=True)
            runtime = self._forming[group] = Runtime(self)
        self._mates[worker] = Mates(worker, runtime, rank)
        await super().main(worker)

    def end(self, worker, restart):
        super().end(worker, restart)
        if (mates := self._mates.pop(worker, None)) is not None:
            mates.runtime.end(ends_the_rest=restart)

    def is_expected(self, error):
        alone = type(error) is CoordinationError and "alone has given up" in str(error)
        return isinstance(error, MateGone) or alone or super().is_expected(error)

    def new_driver(self, worker, client, options, executor, saver):
        mates = self._mates[worker]
        plane = GroupPlane(worker, self, mates, executor)
        return GroupDriver(client, options, executor, plane, saver, mates)
