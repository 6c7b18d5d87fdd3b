"""What DiLoCo takes as parameters."""

import logging
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from coordsvc_client import InvalidRequest
from coordsvc_client.jax._arrays.snapshot import Snapshot

_log = logging.getLogger("coordsvc_client.jax")


def first_own(params: Any, local_state: Any) -> Snapshot:
    """NumPy's arrays and Python's floats in `params` become JAX's, as `jit` would make them."""

    def to_jax(leaf: Any) -> Any:
        if not isinstance(leaf, np.ndarray | np.generic | float):
            return leaf
        with jax.transfer_guard_host_to_device("allow"):
            return jnp.array(np.asarray(leaf))

    return Snapshot.first({"local_state": local_state, "params": jax.tree.map(to_jax, params)}, 0)


def check_params(params: Sequence[Any], names: Sequence[str], fragments: int) -> None:
    for name, leaf in zip(names, params, strict=True):
        if not (isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jnp.floating)):
            raise InvalidRequest(
                f"the leaf {name!r} is of type {getattr(leaf, 'dtype', type(leaf).__name__)}, and "
                "only floating-point arrays can be averaged; move it to local_state"
            )
    if fragments > len(params):
        remedy = "lower fragments, or split a stacked leaf" if params else "give the model's arrays"
        raise InvalidRequest(
            f"a fragment is at least one leaf, and params has {len(params)} for "
            f"fragments={fragments}; {remedy}"
        )
    placed = [(name, leaf) for name, leaf in zip(names, params, strict=True) if leaf.committed]
    for name, leaf in placed:
        if leaf.devices() != placed[0][1].devices():
            raise InvalidRequest(
                f"the leaves {placed[0][0]!r} and {name!r} lie on different devices, and an outer "
                "step is one jitted call; shard all of params over the same devices"
            )


def check_places(shared: Sequence[Any], own: Sequence[Any], names: Sequence[str]) -> None:
    """After a first step. The global parameters stay where the program gave them."""
    pairs = [x for x in zip(names, shared, own, strict=True) if isinstance(x[2], jax.Array)]
    remedy = "put params on the devices, sharded as a step leaves them, before you pass them"
    for name, old, new in pairs:
        if old.committed and new.committed and old.devices() != new.devices():
            raise InvalidRequest(f"inner_fn has moved {name!r} to other devices; {remedy}")
    for name, old, new in pairs:
        if old.sharding.shard_shape(old.shape) != new.sharding.shard_shape(new.shape):
            text = "inner_fn shards %r otherwise than its global copy, which may waste memory; %s"
            _log.warning(text, name, remedy)
            return
