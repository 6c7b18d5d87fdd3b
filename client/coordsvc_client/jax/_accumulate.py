"""`step.accumulate`: the mean of a function over a step's shards, whoever runs them."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from coordsvc_client import InvalidRequest
from coordsvc_client.jax._arrays.aliasing import check_untied
from coordsvc_client.jax._arrays.leaves import bytes_of, on_cpu
from coordsvc_client.jax._arrays.settings import own_settings
from coordsvc_client.jax._arrays.shards import own_slabs, to_host
from coordsvc_client.jax._arrays.snapshot import leaf_names
from coordsvc_client.jax._arrays.spanning import spans
from coordsvc_client.jax._data_parallel.attempt import Attempt
from coordsvc_client.jax._loader import Batches, Loader

# A large tree is summed in about this many parts, so that it is never held twice.
_PARTS = 8
_SMALLEST_PART = 1 << 22  # In elements.
_MOST_OUTLINES = 64


class Accumulator:
    """Give `add` each of `batches`, and then take the `mean`."""

    def __init__(
        self, step: Any, fn: Callable[..., Any], loader: Loader[Any], arguments: tuple[Any, ...]
    ) -> None:
        if not callable(fn) or not isinstance(loader, Loader):
            raise InvalidRequest(
                "accumulate takes a function, a Loader(dataset, shards) and the function's first "
                f"arguments, not a {type(fn).__name__} and a {type(loader).__name__}"
            )
        self._fn, self._loader = fn, loader
        self._key, self._index = step.key, step.index
        self._attempt: Attempt = step._attempt
        self._arguments: tuple[list[Any], Any] = jax.tree.flatten(arguments)
        check_untied(arguments, self._arguments[0], "the function that accumulate calls")
        self._shards = loader._shards
        self._mine = step.shards(self._shards)
        self._structure: Any = None
        self._types: list[tuple[Any, tuple[int, ...]]] = []
        self._totals: list[Any] = []
        self._added = 0
        self._upcoming: tuple[bytes, ...] = ()
        # Reading begins before this call's turn. Only at its turn does a replay know what to read.
        self._batches = None if self._attempt.replaying else self._plan()

    def batches(self) -> Batches[Any]:
        return self._batches or self._plan()

    def _plan(self) -> Batches[Any]:
        """A member with no shard runs one too, and adds zeros.

        Only that tells on which devices the results lie, and a mean that lay otherwise could round
        differently in the update. A replay must be quicker than that, so it goes by an earlier
        one that had the same sums ahead of it.
        """
        self._upcoming = tuple(self._attempt.upcoming_sums())
        if not self._mine and (known := self._loader._outlines.get(self._upcoming)):
            self._structure, self._types, self._totals = known[0], known[1], list(known[2])
            return self._loader._batches(self._index, range(0))
        self._attempt.runs_a_shard = True
        return self._loader._batches(self._index, self._mine or range(1))

    def add(self, shard: int, batch: Any) -> None:
        result = self._call(batch, self._key(shard))
        leaves, structure = jax.tree.flatten(result)
        leaves = [_checked(leaf, result, at) for at, leaf in enumerate(leaves)]
        types = [(leaf.dtype, leaf.shape) for leaf in leaves]
        _drain_cpus(leaves)
        if not self._added:
            self._structure, self._types, self._totals = structure, types, leaves
        elif (structure, types) != (self._structure, self._types):
            raise InvalidRequest(self._mismatch(shard, result, types))
        else:
            del result
            # The first result is not ours to donate: it may be a leaf of the state.
            add = _add if self._added == 1 else _add_in_place
            with _where_they_lie():
                for at, leaf in enumerate(leaves):
                    if leaf.dtype != jax.dtypes.float0:
                        self._totals[at] = add(self._totals[at], leaf)
                    leaves[at] = None
        _drain_cpus(self._totals)
        self._added += 1

    async def mean(self) -> Any:
        attempt, totals, outlines = self._attempt, self._totals, self._loader._outlines
        if self._upcoming and self._added:
            if len(outlines) >= _MOST_OUTLINES:
                del outlines[next(iter(outlines))]
            outlines[self._upcoming] = (self._structure, self._types, [*map(_outline, totals)])
        for part in self._parts():
            mine: list[Any] = [None] * len(totals)
            with _where_they_lie():
                for at in part:
                    mine[at] = _widened(totals[at]) if self._mine else _zeros(totals[at])
                    totals[at] = None
            # In the result's own structure, so that members compare the leaves' names.
            tree = await attempt.reduce(self._structure.unflatten(mine), mean=False)
            sums = jax.tree.leaves(tree)
            del mine, tree
            with _where_they_lie():
                for at in part:
                    totals[at] = _divide(sums.pop(0), self._shards, _mean_type(self._types[at][0]))
        _drain_cpus(totals)
        return self._structure.unflatten(totals)

    def _call(self, batch: Any, key: jax.Array) -> Any:
        leaves, structure = self._arguments
        arguments = structure.unflatten(leaves)
        result = self._fn(*arguments, batch, key)
        if not self._loader._was_accumulated:  # Once, since it may have to compare all the weights.
            _check_nothing_is_lost(structure.unflatten(leaves), arguments, result)
            self._loader._was_accumulated = True
        return result

    def _parts(self) -> Iterator[list[int]]:
        """At least one. They depend on nothing but the leaves' types, so all members agree."""
        sizes = {
            at: math.prod(shape)
            for at, (dtype, shape) in enumerate(self._types)
            if dtype != jax.dtypes.float0
        }
        most = max(_SMALLEST_PART, sum(sizes.values()) // _PARTS)
        part: list[int] = []
        filled = 0
        for at, size in sizes.items():
            if part and filled + size > most:
                yield part
                part, filled = [], 0
            part.append(at)
            filled += size
        yield part

    def _mismatch(self, shard: int, result: Any, types: list[Any]) -> str:
        first = self._structure.unflatten(self._totals)
        before, now = (
            {name: f"{dtype}{list(shape)}" for name, (dtype, shape) in zip(*each, strict=True)}
            for each in ((leaf_names(first), self._types), (leaf_names(result), types))
        )
        differences = (
            f"the leaf {name!r} is {before.get(name, 'missing')}, then {now.get(name, 'missing')}"
            for name in before | now
            if before.get(name) != now.get(name)
        )
        what = next(differences, "a container's type or a static field differs")
        return (
            f"the results for shards {self._mine[0]} and {shard} cannot be added: {what}; "
            "accumulate's function must return the same structure, shapes and dtypes for each shard"
        )


def _check_nothing_is_lost(given: Any, afterwards: Any, result: Any) -> None:
    """A plain loop keeps what a call changes in a module, such as BatchNorm's statistics."""
    before = dict(zip(leaf_names(given), jax.tree.leaves(given), strict=True))
    for name, leaf in zip(leaf_names(afterwards), jax.tree.leaves(afterwards), strict=True):
        which = f"the leaf {name!r} of its arguments"
        if isinstance(old := before.get(name, leaf), jax.Array) and old.is_deleted():
            raise InvalidRequest(
                f"accumulate's function has donated {which}, which the next shard and the update "
                "need; donate the state only in the update, after step.commit()"
            )
        if not any(_same(leaf, each) for each in (old, *jax.tree.leaves(result))):
            raise InvalidRequest(
                f"accumulate's function has changed {which}, and that would be lost. Return "
                "statistics, and put their mean into the state; draw randomness from the key that "
                "the function is given; or work on a copy, such as nnx.clone(model)"
            )


def _same(one: Any, other: Any) -> bool:
    if one is other:
        return True
    if not all(hasattr(each, "dtype") for each in (one, other)):
        return type(one) is type(other) and bool(one == other)
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    if spans(one) or spans(other):
        return [*map(bytes_of, own_slabs(one))] == [*map(bytes_of, own_slabs(other))]
    return bytes_of(to_host(one)) == bytes_of(to_host(other))


def _checked(leaf: Any, result: Any, at: int) -> Any:
    """The leaf as a JAX array."""
    typed = isinstance(leaf, jax.Array | np.ndarray | np.generic)
    if typed and leaf.dtype == jax.dtypes.float0:  # The gradient of an integer.
        return np.zeros(leaf.shape, leaf.dtype)
    if isinstance(leaf, jax.core.Tracer):
        problem = "is being traced; call step.accumulate outside jit, and jit its function"
    elif not typed and not isinstance(leaf, int | float | complex):
        problem = f"is {leaf!r:.60}; return only numbers and arrays of them"
    elif typed and not (jnp.issubdtype(leaf.dtype, jnp.number) or leaf.dtype == bool):
        problem = f"has the dtype {leaf.dtype}, which has no mean; leave it out"
    else:
        return leaf if isinstance(leaf, jax.Array) else _to_device(leaf)
    name = leaf_names(result)[at]
    raise InvalidRequest(f"in what accumulate's function returned, the leaf {name!r} {problem}")


def _to_device(value: Any) -> Any:
    """By way of a copy, since the function may fill the same NumPy array for the next shard."""
    return jax.device_put(np.array(value, _mean_type(np.asarray(value).dtype)))


def _where_they_lie() -> AbstractContextManager[None]:
    """For our work on the results, which need not lie on the mesh that the program has set."""
    return own_settings(x64=jax.enable_x64.value)


def _mean_type(dtype: Any) -> Any:
    return dtype if jnp.issubdtype(dtype, jnp.inexact) else jax.dtypes.canonicalize_dtype(float)


def _sum_type(dtype: Any) -> Any:
    """Rounding to 16 bits after each shard would make the result depend on who ran which."""
    mean = _mean_type(dtype)
    return mean if mean.itemsize >= 4 else np.dtype(np.float32)


def _outline(leaf: Any) -> Any:
    """All that `_zeros` needs of it."""
    if not isinstance(leaf, jax.Array):
        return leaf
    home = leaf.sharding if leaf.committed else None
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=home)


def _zeros(like: Any) -> jax.Array:
    return jnp.zeros(like.shape, _sum_type(like.dtype), device=_outline(like).sharding)


def _widen(leaf: jax.Array) -> jax.Array:
    return leaf.astype(_sum_type(leaf.dtype))


def _widened(leaf: jax.Array) -> Any:
    return leaf if leaf.dtype == _sum_type(leaf.dtype) else _widen_jitted(leaf)


def _plus(total: jax.Array, leaf: jax.Array) -> jax.Array:
    return _widen(total) + _widen(leaf)


# These take a leaf at a time: each can be freed at once, and leaves may lie on different devices.
_widen_jitted = jax.jit(_widen)
_add = jax.jit(_plus)
_add_in_place = jax.jit(_plus, donate_argnums=0)


@partial(jax.jit, static_argnums=(1, 2))
def _divide(total: jax.Array, shards: int, dtype: Any) -> jax.Array:
    return (total / shards).astype(dtype)


def _drain_cpus(values: list[Any]) -> None:
    """Waits for arrays that lie on several CPU devices, so that no collective shares their queues.

    A call to a CPU device whose queue is full blocks one of XLA's threads. With few cores, that may
    be the one which a collective needs, and all wait for ever. Our call for each leaf fills it.
    """
    arrays = (each for each in values if isinstance(each, jax.Array))
    jax.block_until_ready([x for x in arrays if len(x.sharding.device_set) > 1 and on_cpu(x)])
