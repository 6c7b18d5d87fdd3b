"""Lays a pytree out as flat arrays for the ring, and puts the totals back."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from coordsvc_client import InvalidRequest
from coordsvc_client.jax._leaves import HostArray, place, to_host
from coordsvc_client.jax._state import leaf_names

# Below this, copying a leaf into a shared buffer costs less than sending it by itself.
_PACK_BELOW_BYTES = 1 << 18


class Summands:
    def __init__(self, tree: Any, *, mean: bool) -> None:
        self._given, self._structure = jax.tree.flatten(tree)
        self._arrays = []
        for index, value in enumerate(self._given):
            if (problem := _problem(value)) is not None:
                raise InvalidRequest(f"cannot sum the leaf {leaf_names(tree)[index]!r}: {problem}")
            self._arrays.append(_as_array(value, mean))
        # Unlike a treedef's text, the names hold no memory addresses.
        layout = (mean, leaf_names(tree), [(each.dtype.name, each.shape) for each in self._arrays])
        self.digest = hashlib.blake2b(repr(layout).encode(), digest_size=16).digest()
        groups: dict[object, list[int]] = {}
        for index, array in enumerate(self._arrays):
            small = array.nbytes < _PACK_BELOW_BYTES
            groups.setdefault(array.dtype.name if small else index, []).append(index)
        self._groups = list(groups.values())

    def __str__(self) -> str:
        counts = Counter(f"{each.dtype.name}{list(each.shape)}" for each in self._arrays)
        listed = [kind if count == 1 else f"{count} x {kind}" for kind, count in counts.items()]
        return ", ".join(listed[:12] + ["..."] * (len(listed) > 12)) or "nothing"

    def flatten(self) -> list[HostArray]:
        """Waits for the values."""
        for array in self._arrays:
            if isinstance(array, jax.Array):
                array.copy_to_host_async()
        flat = [to_host(array).reshape(-1) for array in self._arrays]
        return [
            flat[group[0]] if len(group) == 1 else np.concatenate([flat[each] for each in group])
            for group in self._groups
        ]

    def unflatten(self, totals: Sequence[HostArray]) -> Any:
        results: list[Any] = [None] * len(self._arrays)
        for group, total in zip(self._groups, totals, strict=True):
            offset = 0
            for index in group:
                array, given = self._arrays[index], self._given[index]
                data = total[offset : offset + array.size].reshape(array.shape)
                offset += array.size
                from_numpy = isinstance(given, np.ndarray | np.generic)
                results[index] = data[()] if from_numpy else place(data, given)
        return jax.tree.unflatten(self._structure, results)


def _problem(value: Any) -> str | None:
    if isinstance(value, jax.core.Tracer):
        return "it is being traced; call step.sum between your jitted functions, not inside one"
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        if jnp.issubdtype(value.dtype, jnp.number):
            return None
        return f"its dtype is {value.dtype}; give numbers"
    return None if type(value) in (int, float, complex) else f"it is {value!r:.60}; give numbers"


def _as_array(value: Any, mean: bool) -> Any:
    """A Python number gets JAX's dtype, to match the members that have added arrays to theirs."""
    if not isinstance(value, jax.Array | np.ndarray | np.generic):
        value = np.asarray(value, jax.dtypes.canonicalize_dtype(type(value)))
    if mean and jnp.issubdtype(value.dtype, jnp.integer):
        return value.astype(jax.dtypes.canonicalize_dtype(float))
    return value
