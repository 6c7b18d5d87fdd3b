"""A small Flax transformer learns to sort digits, with Optax, on workers that come and go.

coordsvc run -n 2 -- python examples/transformer.py CHECKPOINT_DIRECTORY
"""

import argparse
import asyncio
import sys

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import coordsvc_client
from coordsvc_client.jax import Checkpoints, Step, train

DIGITS, LENGTH, WIDTH = 10, 6, 32
SHARDS, SHARD_SIZE = 4, 16


class Block(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.attention_norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(4, WIDTH, decode=False, rngs=rngs)
        self.mlp_norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.up = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs)
        self.down = nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)
        self.dropout = nnx.Dropout(0.05)

    def __call__(self, x: jax.Array, rngs: nnx.Rngs | None) -> jax.Array:
        x += self.attention(self.attention_norm(x))
        hidden = nnx.gelu(self.up(self.mlp_norm(x)))
        return x + self.down(self.dropout(hidden, deterministic=rngs is None, rngs=rngs))


class Transformer(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.tokens = nnx.Embed(DIGITS, WIDTH, rngs=rngs)
        self.positions = nnx.Embed(LENGTH, WIDTH, rngs=rngs)
        self.first, self.second = Block(rngs), Block(rngs)
        self.head = nnx.Linear(WIDTH, DIGITS, rngs=rngs)

    def __call__(self, digits: jax.Array, rngs: nnx.Rngs | None = None) -> jax.Array:
        x = self.tokens(digits) + self.positions(jnp.arange(LENGTH))
        return self.head(self.second(self.first(x, rngs), rngs))


graph, initial_params = jax.jit(lambda: nnx.split(Transformer(nnx.Rngs(0))))()
optimizer = optax.adamw(5e-3)


@jax.jit
@jax.value_and_grad
def loss_and_grads(params: nnx.State, key: jax.Array) -> jax.Array:
    """One shard's part of the global batch's loss. Its data and its dropout come from its key."""
    for_data, for_dropout = jax.random.split(key)
    digits = jax.random.randint(for_data, (SHARD_SIZE, LENGTH), 0, DIGITS)
    logits = nnx.merge(graph, params)(digits, nnx.Rngs(dropout=for_dropout))
    return optax.softmax_cross_entropy_with_integer_labels(logits, digits.sort()).mean() / SHARDS


@jax.jit
def update(state: dict, grads: nnx.State) -> dict:
    changes, moments = optimizer.update(grads, state["moments"], state["params"])
    return {"params": optax.apply_updates(state["params"], changes), "moments": moments}


add = jax.jit(optax.tree.add)
zeros_like = jax.jit(optax.tree.zeros_like)


async def main(directory: str, steps: int) -> None:
    async def step_fn(state: dict, step: Step) -> dict:
        mine = zeros_like((0.0, state["params"]))  # With many workers, some get no shard.
        for shard in step.shards(SHARDS):
            mine = add(mine, loss_and_grads(state["params"], step.key(shard)))
        loss, grads = await step.sum(mine)
        client.report({"loss": loss}, step=step.index)
        if step.rank == 0 and step.index % 50 == 0:
            print(f"step {step.index}: loss {loss:.3f}, with workers {step.members}")
        return update(state, grads)

    state = {"params": initial_params, "moments": jax.jit(optimizer.init)(initial_params)}
    async with coordsvc_client.connect(preemption_signal="SIGTERM") as client:
        state = await train(client, state, step_fn, steps, checkpoints=Checkpoints(directory))

    digits = jax.random.randint(jax.random.key(1), (1000, LENGTH), 0, DIGITS)
    guesses = jax.jit(lambda params: nnx.merge(graph, params)(digits).argmax(-1))(state["params"])
    print(f"digits in the right place: {(guesses == digits.sort()).mean():.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory")
    parser.add_argument("steps", type=int, nargs="?", default=400)
    arguments = parser.parse_args()
    try:
        asyncio.run(main(arguments.directory, arguments.steps))
    except coordsvc_client.JobFinished:
        print("the others have finished the job")
    except coordsvc_client.Preempted:
        sys.exit("preempted: exiting with a failure, to be restarted")
