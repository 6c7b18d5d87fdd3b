"""Finds what a state shares: memory with the program, and weights with itself."""

import logging
import sys
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from coordsvc_client import InvalidRequest
from coordsvc_client.jax._arrays.leaves import HostArray, is_key, leaf_name, on_cpu
from coordsvc_client.jax._arrays.settings import own_settings

_log = logging.getLogger("coordsvc_client.jax")

# On the CPU these take over a host array's memory if it happens to be aligned, and JAX does not
# tell whether they did. But it records the calls that made each array. The innermost come first.
_MAKERS_THAT_BORROW = {
    ("batched_device_put", "_shard_np_array"),
    ("batched_device_put", "make_array_from_callback"),
    ("batched_device_put", "__init__"),  # Of a key.
    ("from_dlpack", "from_dlpack"),
}
_on_our_memory: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def note_private(array: Any) -> Any:
    """For a JAX array made from host memory that nobody will write to. It is never copied."""
    _on_our_memory[id(array)] = array
    return array


def with_own_memory(values: Sequence[Any], private: Sequence[Any] = ()) -> list[Any]:
    """With a copy of each array that the program could change later, unless it is `private`.

    An array that JAX has computed has memory of its own, and costs nothing here.
    """
    result, borrowed = list(values), []
    known = set(map(id, private))
    last_trace, last_borrows = None, False
    for index, value in enumerate(values):
        if id(value) in known:
            continue
        if isinstance(value, np.ndarray):
            result[index] = _frozen_copy(value)
        elif isinstance(value, jax.Array):
            data: Any = jax.random.key_data(value) if is_key(value) else value
            if (trace := data.traceback) is not last_trace:  # The results of a call share one.
                last_trace, last_borrows = trace, _may_borrow(trace)
            if last_borrows and on_cpu(value) and id(value) not in _on_our_memory:
                if value.is_fully_addressable:
                    borrowed.append(index)
                else:
                    result[index] = _with_own_shards(value)
    if borrowed:
        with own_settings():
            copies = jax.device_put([values[index] for index in borrowed], may_alias=False)
        for index, copy in zip(borrowed, jax.block_until_ready(copies), strict=True):
            result[index] = copy
    return result


def check_untied(
    state: Any, values: Sequence[Any], user: str = "step_fn", *, warn: bool = False
) -> None:
    """An NNX module is a graph, and comes apart where it is rebuilt as a tree.

    What two entries of the state share gets at most a warning. It may be meant as a value: an
    average starts as the weights themselves.
    """
    nnx = sys.modules.get("flax.nnx")
    if nnx is None or len(set(map(id, values))) == len(values):
        return
    stateful = nnx.Pytree | nnx.Variable

    def repeats(tree: Any) -> Iterator[tuple[Any, ...]]:
        seen: dict[int, Any] = {}

        def is_repeated(node: Any) -> bool:
            if isinstance(node, stateful) and id(node) in seen:
                return bool(jax.tree.leaves(node))
            seen[id(node)] = node
            return False

        ends = jax.tree.leaves_with_path(tree, is_leaf=is_repeated)
        return (path for path, node in ends if isinstance(node, stateful))

    remedy = (
        "take `graph, state = nnx.split(model)`, train that state, and call "
        f"`nnx.merge(graph, state)` in {user}"
    )
    for outer, each in jax.tree.leaves_with_path(state, is_leaf=lambda x: isinstance(x, stateful)):
        for inner in repeats(each):
            raise InvalidRequest(
                f"{leaf_name(outer + inner)!r} is tied to another part of its module, and the two "
                f"would come apart; {remedy}"
            )
    if warn and (path := next(repeats(state), None)):
        _log.warning(
            "%r is also elsewhere in the state, and the two become separate copies; to keep them "
            "tied, %s",
            *(leaf_name(path), remedy),
        )


def _with_own_shards(value: jax.Array) -> Any:
    with own_settings():
        shards = jax.device_put([each.data for each in value.addressable_shards], may_alias=False)
    copy = jax.make_array_from_single_device_arrays(value.shape, value.sharding, shards)
    return jax.block_until_ready(copy)


def _may_borrow(trace: Any) -> bool:
    calls = trace.raw_frames()[0][:2] if trace is not None else ()
    return tuple(code.co_name for code in calls) in _MAKERS_THAT_BORROW


def _frozen_copy(array: HostArray) -> HostArray:
    copy = array.copy(order="K")
    copy.flags.writeable = False
    return copy
