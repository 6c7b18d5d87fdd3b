"""The outer optimizer of one fragment."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from coordsvc_client import InvalidRequest
from coordsvc_client.jax._errors import describe

_RATE, _MOMENTUM = 0.7, 0.9


class OuterOptimizer:
    """It works in float32 at least, whatever the parameters are.

    The optimizer is shown the whole tree, so that masks and labels by name apply. The leaves of
    other fragments are empty there.
    """

    def __init__(self, optimizer: Any, structure: Any, leaves: slice) -> None:
        self._optimizer = _Nesterov() if optimizer is None else optimizer
        if not all(callable(getattr(self._optimizer, each, None)) for each in ("init", "update")):
            raise InvalidRequest(
                "outer_optimizer must be Optax's, such as optax.sgd(0.7, momentum=0.9, "
                f"nesterov=True), not {optimizer!r:.60}"
            )
        self._structure, self._leaves = structure, leaves
        self.step = jax.jit(self._step)

    def init(self, params: Sequence[Any]) -> Any:
        try:
            state = self._optimizer.init(self._in_tree(params))
            _, after = jax.eval_shape(self._step, params, state, params)
            # A first update may widen a dtype, so the state has that one from the start.
            return jax.tree.map(_with_dtype, state, after)
        except Exception as error:
            raise InvalidRequest(
                "outer_optimizer cannot be traced as update(gradients, state, params): "
                + describe(error)
            ) from error

    def _step(self, mean: Sequence[Any], state: Any, params: Sequence[Any]) -> tuple[Any, Any]:
        changes, state = self._optimizer.update(self._in_tree(mean), state, self._in_tree(params))
        pairs = zip(params, self._structure.flatten_up_to(changes)[self._leaves], strict=True)
        return [(_wide(old) + change).astype(old.dtype) for old, change in pairs], state

    def _in_tree(self, leaves: Sequence[Any]) -> Any:
        every = [jnp.zeros(0, jnp.float32)] * self._structure.num_leaves
        every[self._leaves] = map(_wide, leaves)
        return self._structure.unflatten(every)


class _Nesterov:
    """`optax.sgd(0.7, momentum=0.9, nesterov=True)`, with the same names in a checkpoint."""

    def init(self, params: Any) -> Any:
        return ({"trace": jax.tree.map(jnp.zeros_like, params)},)

    def update(self, gradients: Any, state: Any, params: Any) -> tuple[Any, Any]:
        trace = jax.tree.map(lambda g, t: g + _MOMENTUM * t, gradients, state[0]["trace"])
        changes = jax.tree.map(lambda g, t: -_RATE * (g + _MOMENTUM * t), gradients, trace)
        return changes, ({"trace": trace},)


def _wide(leaf: Any) -> Any:
    return leaf if leaf.dtype.itemsize >= 4 else leaf.astype(jnp.float32)


def _with_dtype(leaf: Any, like: Any) -> Any:
    leaf = jnp.asarray(leaf)
    return leaf if leaf.dtype == like.dtype else leaf.astype(like.dtype)
