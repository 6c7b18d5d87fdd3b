"""A small transformer over bytes, and 6 MB of text for it: code, comments and documentation.

The text is the source of Python's standard library, which comes with the interpreter: © Python
Software Foundation, under the PSF License. So losses differ a little between releases of Python.
"""

import re
import sysconfig
import zlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

LAYERS, WIDTH, HEADS, LENGTH, ROWS = 2, 64, 4, 32, 16
_PACKAGES = (
    *("asyncio", "collections", "concurrent", "email", "html", "http", "importlib", "json"),
    *("logging", "multiprocessing", "pydoc_data", "re", "urllib", "wsgiref", "xml", "xmlrpc"),
)


def _batches(files):
    """In a fixed random order. No byte is a target in two of them."""
    # Indentation would be a quarter of the text, and is too easy.
    text = re.sub(rb" {2,4}", b"\t", b"".join(each.read_bytes() for each in files))
    windows = np.lib.stride_tricks.sliding_window_view(np.frombuffer(text, np.uint8), LENGTH + 1)
    passages = np.random.default_rng(0).permutation(windows[::LENGTH])
    return passages[: len(passages) // ROWS * ROWS].reshape(-1, ROWS, LENGTH + 1)


def _split():
    """One file in ten is held out whole, since passages of one file have much in common."""
    library = Path(sysconfig.get_path("stdlib"))
    files = [*library.glob("[!_]*.py")]
    files += [each for package in _PACKAGES for each in (library / package).rglob("*.py")]
    held_out = {x for x in files if zlib.crc32(bytes(x.relative_to(library))) % 10 == 0}
    return _batches(sorted(set(files) - held_out)), _batches(sorted(held_out))


TRAINING, HELD_OUT = _split()


def batch(index):
    """Nothing repeats until the text runs out."""
    return TRAINING[index % len(TRAINING)]


def new_params(seed=0):
    random = np.random.default_rng(seed)

    def matrix(rows, columns):
        return jnp.asarray(random.normal(0, 0.05, (rows, columns)).astype(np.float32))

    layers = [
        {
            "attend": matrix(WIDTH, 3 * WIDTH),
            "mix": matrix(WIDTH, WIDTH),
            "up": matrix(WIDTH, 4 * WIDTH),
            "down": matrix(4 * WIDTH, WIDTH),
        }
        for _ in range(LAYERS)
    ]
    ends = {"bytes": matrix(256, WIDTH), "predict": matrix(WIDTH, 256)}
    return {**ends, "places": matrix(LENGTH, WIDTH), "layers": layers}


def new_optimizer(steps, rate):
    """AdamW, whose rate rises for a twentieth of the steps and then falls to 0."""
    schedule = optax.warmup_cosine_decay_schedule(0, rate, steps // 20, steps)
    return optax.chain(
        optax.clip_by_global_norm(1), optax.adamw(schedule, b2=0.99, weight_decay=0.1)
    )


def _norm(x):
    return x * jax.lax.rsqrt((x * x).mean(axis=-1, keepdims=True) + 1e-5)


def _attend(heads):
    query, key, value = heads.reshape(-1, LENGTH, 3, HEADS, WIDTH // HEADS).transpose(2, 0, 3, 1, 4)
    future = jnp.triu(jnp.full((LENGTH, LENGTH), -1e9), 1)
    weights = jax.nn.softmax(query @ key.mT / (WIDTH / HEADS) ** 0.5 + future)
    return (weights @ value).transpose(0, 2, 1, 3).reshape(-1, WIDTH)


def loss(params, batch):
    """Of predicting each next byte, in nats."""
    batch = batch.astype(jnp.int32)
    hidden = (params["bytes"][batch[:, :-1]] + params["places"]).reshape(-1, WIDTH)
    for layer in params["layers"]:
        hidden += _attend(_norm(hidden) @ layer["attend"]) @ layer["mix"]
        hidden += jax.nn.relu(_norm(hidden) @ layer["up"]) @ layer["down"]
    logits = _norm(hidden) @ params["predict"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:].ravel()).mean()


@jax.jit
def _mean_loss(params, batches):
    return jax.lax.map(lambda each: loss(params, each), batches).mean()


def held_out_loss(params):
    return float(_mean_loss(params, HELD_OUT[:512]))
