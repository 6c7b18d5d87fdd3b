"""A small transformer over bytes, whose every large array is sharded over all of JAX's devices."""

import argparse
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax

LAYERS, WIDTH, HEADS, LENGTH, ROWS = 2, 64, 4, 32, 8
TEXT = np.frombuffer(inspect.getsource(argparse).encode(), np.uint8)
# A large eps keeps rounding from growing, so that runs on any number of devices can be compared.
optimizer = optax.adamw(3e-3, eps=1e-4)


def mesh():
    """Inside `distributed`, these are the devices of this process's group."""
    return jax.sharding.Mesh(jax.devices(), "fsdp")


def fsdp(tree):
    """Shards each matrix along its longer side, and replicates the rest."""

    def sharding(leaf):
        longer = ["fsdp" if at == np.argmax(leaf.shape) else None for at in range(leaf.ndim)]
        return jax.NamedSharding(mesh(), jax.P(*longer) if leaf.ndim > 1 else jax.P())

    return jax.tree.map(sharding, tree)


def new_state():
    keys = iter(jax.random.split(jax.random.key(0), 4 * LAYERS + 2))

    def matrix(rows, columns):
        return jax.random.normal(next(keys), (rows, columns)) / 20

    layers = [
        {
            "attend": matrix(WIDTH, 3 * WIDTH),
            "mix": matrix(WIDTH, WIDTH),
            "up": matrix(WIDTH, 4 * WIDTH),
            "down": matrix(4 * WIDTH, WIDTH),
            "gain": jnp.ones(WIDTH),
        }
        for _ in range(LAYERS)
    ]
    params = {"bytes": matrix(256, WIDTH), "places": matrix(LENGTH, WIDTH), "layers": layers}
    return {"params": params, "moments": optimizer.init(params)}


class Batches:
    def __getitem__(self, index):
        starts = np.random.default_rng(index).integers(len(TEXT) - LENGTH, size=ROWS)
        return TEXT[starts[:, None] + np.arange(LENGTH + 1)].astype(np.int32)


def loss(params, batch):
    batch = jax.lax.with_sharding_constraint(batch, jax.NamedSharding(mesh(), jax.P("fsdp")))
    hidden = params["bytes"][batch[:, :-1]] + params["places"]
    for layer in params["layers"]:
        heads = (jax.nn.standardize(hidden) @ layer["attend"]).reshape(ROWS, LENGTH, 3 * HEADS, -1)
        attended = jax.nn.dot_product_attention(*jnp.split(heads, 3, axis=2), is_causal=True)
        hidden += attended.reshape(hidden.shape) @ layer["mix"]
        hidden += (
            jax.nn.gelu(jax.nn.standardize(hidden) * layer["gain"] @ layer["up"]) @ layer["down"]
        )
    logits = jax.nn.standardize(hidden) @ params["bytes"].T
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()


def functions():
    """Each is told where its results must lie, so that no process ever holds a whole state."""
    places = fsdp(jax.eval_shape(new_state))

    def gradients(params, batch, _key):
        return jax.value_and_grad(loss)(params, batch)

    def update(state, grads):
        changes, moments = optimizer.update(grads, state["moments"], state["params"])
        return {"params": optax.apply_updates(state["params"], changes), "moments": moments}

    return (
        jax.jit(new_state, out_shardings=places),
        jax.jit(gradients, out_shardings=(None, places["params"])),
        jax.jit(update, out_shardings=places, donate_argnums=0),
    )
