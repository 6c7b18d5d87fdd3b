"""DiLoCo's data plane, in which a delta is the batch numbers behind it."""

import json
import zlib
from concurrent.futures import Future

from coordsvc_client.jax import StepAborted
from coordsvc_client.jax._arrays.snapshot import Snapshot
from coordsvc_client.jax._lockstep import events as on
from tests.simulation.training.plane import Plane

_POLL = 0.05


def state_of(step, entered, next_batch):
    """The model is the batches that have entered each fragment. As text, it can be a leaf."""
    return Snapshot.of(json.dumps([entered, next_batch]), step)


class WindowPlane(Plane):
    def __init__(self, worker, network, program, options, executor):
        super().__init__(worker, network, program)
        self.options, self.stride, self._executor = options, options.stride, executor
        self.state = state_of(0, [[]] * options.fragments, 0)
        self.is_compiled = False
        self.discard_own_work()

    @property
    def next_batch(self):
        return json.loads(self.state.tree())[1]

    def discard_own_work(self):
        self.unmerged, self._delta = [() for _ in range(self.options.fragments)], None

    async def begin_attempt(self, timeout, news):
        self._program.on_attempt(self)
        self._failure, self._sum = None, Future()
        self._averaging = self.worker.spawn(self._average(timeout, news))

    def failure(self):
        return self._failure

    def serve_joiners(self, snapshot):
        self.feed.begin_attempt(snapshot)

    async def run_inner(self, move, allow_donation):
        self.is_lent = True
        await allow_donation()
        await self.rehearse((), 0)
        await self.worker.sleep(self._program.on_inner_step(self, move))
        self.unmerged = [(*each, move.batch) for each in self.unmerged]
        self.is_lent = False

    async def take_delta(self, move):
        if self._delta is not None:
            self._program.problems.append(f"task {self.task_id} takes a second delta in a window")
        self._delta = self.unmerged[move.fragment]
        self._program.on_delta(self, move, self._delta)

    async def await_average(self, move):
        began = self.worker.clock.now
        await self._executor.wait(self._sum)
        self._program.on_wait(self, self.worker.clock.now - began)
        if (batches := self._sum.result()) is None:
            return False
        self._total = (batches, move.next_batch)
        self._proposed = self._after_window(self._total)
        return True

    def end_attempt(self):
        self._averaging.cancel()

    async def adopt(self):
        self.unmerged[self.options.fragment_at(self.state.step)], self._delta = (), None
        await super().adopt()
        self._program.on_adoption(self)

    async def take_digests(self):
        model = (self._proposed or self.state).tree()
        return on.DigestsTaken((zlib.crc32(model.encode()),), ["model"])

    async def rehearse(self, members, rank):
        if not self.is_compiled:
            await self.worker.sleep(self._program.compile_seconds)
        self.is_compiled = True

    async def _replay(self, total, compiles, allow_donation):
        await self.worker.sleep(self.replay_seconds * (0.5 + self._random.random()))
        self.state = self._after_window(total)

    def _after_window(self, total):
        step, options = self.state.step, self.options
        (entered, _), (batches, next_batch) = json.loads(self.state.tree()), total
        entered[options.fragment_at(step)] += batches
        return state_of(options.after(step), entered, next_batch)

    async def _average(self, timeout, news):
        outgoing, incoming, clock = self._outgoing, self._incoming, self.worker.clock
        began = None

        async def watch_until(done):
            while not done():
                await self.worker.sleep(_POLL)
                if reason := news() or (outgoing and outgoing.ended and "the connection broke"):
                    raise StepAborted(reason)

        try:
            await watch_until(lambda: self._delta is not None)
            total = passing = self._delta
            for _ in self.round.members[1:]:
                if not self._send(outgoing, passing):
                    raise StepAborted("the connection broke")
                began = clock.now
                await self._until(lambda: self._can_receive(incoming), timeout, news)
                incoming.received, began = incoming.received + 1, None
                total += (passing := incoming.on_the_wire.popleft())
            self._sum.set_result(tuple(sorted(total)))
            await watch_until(lambda: False)
        except StepAborted as error:
            waited = 0.0 if began is None else clock.now - began
            starved_at = None if began is None or news() else incoming.received
            sent = outgoing.sent if outgoing and not outgoing.reset else None
            self._failure = on.StepFailed(str(error), waited, sent, starved_at, clock.now)
            self.drop_ring()
            if not self._sum.done():
                self._sum.set_result(None)
