"""A deep residual perceptron with Adam. Its layers are unrolled, so XLA takes seconds over them."""

import time
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

from benchmarks.steps import SHARD_SECONDS

_LAYERS, _WIDTH, _ROWS = 86, 512, 2
_optimizer = optax.adam(1e-4)


def initial_state() -> Any:
    """258 MiB, of which a third is parameters."""
    keys = jax.random.split(jax.random.key(0), _LAYERS)
    params = [jax.random.normal(each, (_WIDTH, _WIDTH)) / _WIDTH for each in keys]
    return {"params": params, "moments": _optimizer.init(params)}


def gradient(params: Any, batch: int, key: jax.Array) -> Any:
    """The sleep stands for an accelerator: it takes no core, and cannot be cut short."""
    grads = jax.block_until_ready(_gradient(params, key))
    time.sleep(SHARD_SECONDS)
    return grads


@jax.jit
@jax.grad
def _gradient(params: Any, key: jax.Array) -> jax.Array:
    inputs = hidden = jax.random.normal(key, (_ROWS, _WIDTH))
    for weights in params:
        hidden += jax.nn.gelu(jax.nn.standardize(hidden) @ weights)
    return jnp.mean((hidden - jnp.sin(inputs)) ** 2)


@partial(jax.jit, donate_argnums=0)
def update(state: Any, grads: Any) -> Any:
    changes, moments = _optimizer.update(grads, state["moments"])
    return {"params": optax.apply_updates(state["params"], changes), "moments": moments}
