"""Finds the leaves that hold NaN or infinity."""

import cmath
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np

from coordsvc_client.jax._arrays.leaves import HostArray, Leaf, python_value
from coordsvc_client.jax._arrays.shards import own_slabs
from coordsvc_client.jax._arrays.snapshot import Snapshot

_ELEMENTS_AT_ONCE = 1 << 18


def not_finite(state: Snapshot) -> list[str]:
    pairs: Iterable[tuple[Leaf, Any]] = zip(state.leaves(), state.values, strict=True)
    return [leaf.name for leaf, value in pairs if not is_finite(leaf, own_slabs(value))]


def is_finite(leaf: Leaf, pieces: Iterable[HostArray]) -> bool:
    """The pieces are not asked for unless the leaf is an array of floats."""
    if leaf.kind == "python":
        return leaf.dtype not in ("float", "complex") or cmath.isfinite(python_value(leaf))
    if not jnp.issubdtype(jnp.dtype(leaf.dtype), jnp.inexact):
        return True
    return all(
        _all_finite(flat[start : start + _ELEMENTS_AT_ONCE])
        for flat in (each.reshape(-1) for each in pieces)
        for start in range(0, flat.size, _ELEMENTS_AT_ONCE)
    )


def _all_finite(values: HostArray) -> bool:
    if values.dtype.name == "bfloat16":  # NumPy has no fast loop for it, so read the exponents.
        return bool((values.view(np.uint16) & 0x7FFF).max() < 0x7F80)
    return bool(np.isfinite(values).all())
