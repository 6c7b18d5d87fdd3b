"""What `step_fn` is given."""

import time
from typing import Any, TypeVar

import jax
import numpy as np

from coordsvc_client import InvalidRequest
from coordsvc_client.jax._arguments import whole
from coordsvc_client.jax._arrays.leaves import HostArray
from coordsvc_client.jax._arrays.summands import Summands
from coordsvc_client.jax._errors import StepAborted
from coordsvc_client.jax._executor import Runtime, run_now
from coordsvc_client.jax._mesh.links import Patience
from coordsvc_client.jax._mesh.ring import Disagreement, Ring
from coordsvc_client.jax._tracing import Tracer

_Tree = TypeVar("_Tree")
_MAX_SHARDS = 2**32 - 1


class Attempt:
    """One try at a step: its use of the ring, and why it was given up, if it was."""

    def __init__(
        self, rnd: Any, ring: Ring, patience: Patience, runtime: Runtime, tracer: Tracer
    ) -> None:
        self._tracer = tracer
        self.round = rnd
        self.failure: str | None = None
        self.over = False
        """Set once it has been finished or has failed. A sum that is still running then ends."""
        self._returned = False
        self.seconds_in_sums = 0.0
        """Waiting for this member's own arrays does not count."""
        self._ring = ring
        self._runtime = runtime
        self.patience = Patience(
            patience.timeout,
            lambda: self.failure or ("the step is over" if self.over else patience.objection()),
        )

    async def reduce(self, tree: Any, *, mean: bool) -> Any:
        if self.over or self._returned:
            raise InvalidRequest(
                f"step {self.round.step} is over; sum with the step that step_fn is given, "
                "and await every sum before it returns"
            )
        summands = Summands(tree, mean=mean)
        try:
            totals = await self._runtime.offload(lambda: self._reduce(summands, mean))
        except BaseException as error:
            # However it ended, and even if step_fn swallows this, the ring is now out of step.
            self.give_up(str(error) if isinstance(error, StepAborted) else "a sum was interrupted")
            raise
        return summands.unflatten(totals)

    async def finish(self, values: list[Any]) -> None:
        """Waits until the next state has been computed: a vote for it must not be a promise."""
        self._returned = True

        def work() -> None:
            self.patience.check()
            self._ring.end_step(self.round.number, self.patience)
            jax.block_until_ready(values)

        await self._runtime.offload(work)

    def give_up(self, reason: str) -> None:
        self.failure = self.failure or reason

    def _reduce(self, summands: Summands, mean: bool) -> list[HostArray]:
        arrays = summands.flatten()
        self.patience.check()
        label, began = (self.round.number, summands.digest), time.monotonic()
        try:
            with self._tracer.waiting("sum"):
                return self._ring.reduce(
                    arrays, self._ring.size if mean else 1, label, self.patience
                )
        except Disagreement as other:
            did = "had finished its step" if other.finished else "summed something else"
            raise StepAborted(
                f"it summed {summands} where {other.peer} {did}; every member, even one with no "
                "shard, must make the same calls of step.sum, with the same shapes and dtypes"
            ) from None
        except StepAborted as error:
            self.give_up(str(error))  # Before a sum that is queued behind this one can start.
            raise
        finally:
            self.seconds_in_sums += time.monotonic() - began


class StepBase:
    """The part of a step that never waits."""

    def __init__(self, attempt: Attempt, root_key: jax.Array) -> None:
        self._attempt = attempt
        self._root_key = root_key

    @property
    def index(self) -> int:
        """Counts the committed steps, from 0. A step that is tried again keeps it."""
        return int(self._attempt.round.step)

    @property
    def members(self) -> tuple[int, ...]:
        """The tasks that run this attempt at the step, sorted."""
        return tuple(self._attempt.round.members)

    @property
    def rank(self) -> int:
        """This task's position in `members`."""
        return int(self._attempt.round.rank)

    @property
    def world_size(self) -> int:
        """The number of `members`."""
        return int(self._attempt.round.world_size)

    def shards(self, n: int) -> range:
        """This member's part of `range(n)`. It is empty for some if they are more than `n`."""
        n = whole(n, "the number of shards", 0, _MAX_SHARDS)
        start, stop = (-(-n * each // self.world_size) for each in (self.rank, self.rank + 1))
        return range(start, stop)

    def key(self, shard: int | None = None) -> jax.Array:
        """A PRNG key that depends only on the seed, `index` and `shard`.

        Without a shard it is the step's own key, for randomness that all members must share.
        """
        slot = _MAX_SHARDS if shard is None else whole(shard, "shard", 0, _MAX_SHARDS - 1)
        words = np.array([*divmod(self.index, 2**32), slot], np.uint32)
        key: jax.Array = _fold_in_each(self._root_key, words)
        return key

    def __repr__(self) -> str:
        return f"<step {self.index}: rank {self.rank} of {self.world_size}>"


class Step(StepBase):
    """One attempt at a step, under `train`."""

    async def sum(self, tree: _Tree) -> _Tree:
        """Each leaf's total over the members, with the same bits on each.

        Every member must make the same calls, in the same order. Raises `StepAborted` when a
        member has gone. Cancelling it aborts the step.
        """
        total: _Tree = await self._attempt.reduce(tree, mean=False)
        return total

    async def mean(self, tree: _Tree) -> _Tree:
        """`sum`, divided by the number of members, not of shards."""
        average: _Tree = await self._attempt.reduce(tree, mean=True)
        return average


class SyncStep(StepBase):
    """`Step`, under `train_sync`."""

    def sum(self, tree: _Tree) -> _Tree:
        """See `Step.sum`."""
        total: _Tree = run_now(self._attempt.reduce(tree, mean=False))
        return total

    def mean(self, tree: _Tree) -> _Tree:
        """See `Step.mean`."""
        average: _Tree = run_now(self._attempt.reduce(tree, mean=True))
        return average


def root_key(seed: int) -> jax.Array:
    """`jax.random.key` would drop a seed's upper half, unless JAX runs with 64 bits."""
    key: jax.Array = _fold_in_each(jax.random.key(0), np.array(divmod(seed, 2**32), np.uint32))
    return key


@jax.jit
def _fold_in_each(key: jax.Array, words: jax.Array) -> jax.Array:
    for word in words:
        key = jax.random.fold_in(key, word)
    return key
