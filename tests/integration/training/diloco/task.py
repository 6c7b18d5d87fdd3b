"""A worker whose model shows which batches have entered it. It dawdles until a file says hurry."""

import sys
import time
import zlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from coordsvc_client import connect_sync
from coordsvc_client.jax import Checkpoints, train_diloco_sync

STEPS, BATCHES = 3000, 1 << 15


@jax.jit(donate_argnums=(0, 1))
def mark(params, count, batch):
    was_there = sum(jnp.abs(each[batch]) for each in params.values()) > 0
    return jax.tree.map(lambda x: x.at[batch].add(1), params), count + 1, was_there


def first_state():
    return {name: jnp.zeros(BATCHES) for name in "ab"}, jnp.int32(0)


def main(home):
    indices = []

    def inner_fn(params, count, step):
        assert step.batch_index < BATCHES
        params, count, was_there = mark(params, count, step.batch_index)
        if not step.replaying:
            assert not was_there, f"batch {step.batch_index} is in the model already"
            indices.append(step.index)
            if not (home / "hurry").exists():
                time.sleep(0.01 if step.index < STEPS - 500 else 0.3)
        return params, count

    with connect_sync() as client:
        final = train_diloco_sync(
            client,
            *first_state(),
            inner_fn,
            STEPS,
            sync_every=100,
            fragments=2,
            delay=20,
            alpha=0.5,
            compress="bfloat16",
            checkpoints=Checkpoints(home / "saved", every=500),
        )
    print(f"every step once: {indices == [*range(STEPS)]}")
    print(f"final {zlib.crc32(np.concatenate([*final.values()]))}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
