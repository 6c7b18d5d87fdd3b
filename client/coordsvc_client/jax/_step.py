"""What `step_fn` is given."""

import asyncio
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, TypeVar

import jax

from coordsvc_client import InvalidRequest
from coordsvc_client._host.blocking import run_blocking
from coordsvc_client.jax._accumulate import Accumulator
from coordsvc_client.jax._arguments import whole
from coordsvc_client.jax._arrays.keys import NO_SHARD, step_key
from coordsvc_client.jax._data_parallel.attempt import Attempt
from coordsvc_client.jax._loader import Loader
from coordsvc_client.jax._user_code import call_async, call_blocking

_Tree = TypeVar("_Tree")


class StepBase:
    """The part of a step that never waits."""

    _call = staticmethod(call_async)

    def __init__(self, attempt: Attempt, root_key: jax.Array, group_rank: int) -> None:
        self._attempt = attempt
        self._group_rank = group_rank
        self._root_key = root_key

    @property
    def index(self) -> int:
        """Counts the committed steps, from 0. A step that is tried again keeps it."""
        return self._attempt.round.step

    @property
    def members(self) -> tuple[int, ...]:
        """The tasks that run this attempt at the step, sorted. Of a group, the first."""
        members, shift = self._attempt.round.members, self._group_rank
        return tuple(each - shift for each in members) if shift else members

    @property
    def rank(self) -> int:
        """This task's position in `members`, or its group's."""
        return self._attempt.round.rank

    @property
    def world_size(self) -> int:
        """The number of `members`."""
        return len(self._attempt.round.members)

    @property
    def group_rank(self) -> int:
        """This process's position in its group. All else is the same for the whole group."""
        return self._group_rank

    @property
    def replaying(self) -> bool:
        """This call only catches up with a step that the members have made, or only compiles.

        Only under `join="background"`. Its sums give the totals that one member got, and
        `members` and `rank` are that member's. `stop` and `after_commit` do nothing.
        """
        return self._attempt.replaying

    def shards(self, n: int) -> range:
        """This member's part of `range(n)`. It is empty for some if they are more than `n`."""
        return self._attempt.shards(whole(n, "the number of shards", 0, NO_SHARD))

    def key(self, shard: int | None = None) -> jax.Array:
        """A PRNG key that depends only on the seed, `index` and `shard`.

        Without a shard it is the step's own key, for randomness that all members must share.
        """
        slot = NO_SHARD if shard is None else whole(shard, "shard", 0, NO_SHARD - 1)
        return step_key(self._root_key, self.index, slot)

    def stop(self) -> None:
        """If this attempt commits, it is the job's last. Any member may say so before the vote."""
        self._attempt.stop()

    def after_commit(self, fn: Callable[[Any], object]) -> None:
        """Has `fn(new_state)` called on this member, if and when this attempt has committed.

        It must not keep the state's arrays, which the next step may donate. Under `train` it may
        be async.
        """
        if not callable(fn):
            raise InvalidRequest(f"after_commit takes a function of the new state, not {fn!r:.60}")
        self._attempt.after_commit(partial(self._call, fn))

    def __repr__(self) -> str:
        return f"<step {self.index}: rank {self.rank} of {self.world_size}>"


class Step(StepBase):
    """One attempt at a step, under `train`."""

    @cached_property
    def _accumulating(self) -> asyncio.Lock:
        """Calls that are gathered sum in the order of their start, whichever loader is quicker."""
        return asyncio.Lock()

    async def sum(self, tree: _Tree) -> _Tree:
        """Each leaf's total over the members, with the same bits on each.

        Every member must make the same calls, in the same order, from one thread at a time.
        Raises `StepAborted` when a member has gone. Cancelling it aborts the step.
        """
        total: _Tree = await self._attempt.reduce(tree, mean=False)
        return total

    async def mean(self, tree: _Tree) -> _Tree:
        """`sum`, divided by the number of members, not of shards."""
        average: _Tree = await self._attempt.reduce(tree, mean=True)
        return average

    async def accumulate(self, fn: Callable[..., _Tree], loader: Loader[Any], *args: Any) -> _Tree:
        """The mean of `fn(*args, batch, key)` over all the step's shards, the same on each member.

        Each member runs its own shards, with `key(shard)`. Every call gets new containers for
        `args`, so `fn` must return whatever it changes in them. Like `sum`, every member must call
        it.
        """
        accumulator = Accumulator(self, fn, loader, args)
        async with self._accumulating:
            async for shard, batch in accumulator.batches():
                accumulator.add(shard, batch)
            average: _Tree = await accumulator.mean()
        return average

    async def commit(self) -> None:
        """Votes now, after the last sum, so that `step_fn` may then donate the old state.

        It raises `StepAborted`, or returns, and then the step counts. From then on any exception
        drops this task out and is raised by `train`. So is an error if this call is cancelled.
        """
        await self._attempt.commit()


class SyncStep(StepBase):
    """`Step`, under `train_sync`."""

    _call = staticmethod(call_blocking)

    def sum(self, tree: _Tree) -> _Tree:
        """See `Step.sum`."""
        total: _Tree = run_blocking(self._attempt.reduce(tree, mean=False))
        return total

    def mean(self, tree: _Tree) -> _Tree:
        """See `Step.mean`."""
        average: _Tree = run_blocking(self._attempt.reduce(tree, mean=True))
        return average

    def accumulate(self, fn: Callable[..., _Tree], loader: Loader[Any], *args: Any) -> _Tree:
        """See `Step.accumulate`."""
        accumulator = Accumulator(self, fn, loader, args)
        for shard, batch in accumulator.batches():
            accumulator.add(shard, batch)
        average: _Tree = run_blocking(accumulator.mean())
        return average

    def commit(self) -> None:
        """See `Step.commit`."""
        run_blocking(self._attempt.commit())
