"""Trains each case with `train_diloco_sync`: DIRECTORY CASES ADDRESS TASK."""

import json
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import optax

import coordsvc_client
from coordsvc_client.jax import train_diloco_sync
from tests.slow.torchft import problem

inner = optax.sgd(problem.INNER_RATE, problem.INNER_MOMENTUM)


@jax.jit
def descend(layers, momenta, inputs, targets):
    grads = jax.grad(problem.loss)(layers, inputs, targets, jnp.tanh)
    changes, momenta = inner.update(grads, momenta)
    return optax.apply_updates(layers, changes), momenta


def train(directory, case, connection):
    local = []

    def inner_fn(layers, momenta, step):
        local.append(problem.flat(jax.tree.leaves(layers)))
        return descend(layers, momenta, *problem.batch(step.batch_index))

    layers = jax.device_put(problem.initial_layers())
    with connection as client:
        final = train_diloco_sync(
            client,
            layers,
            inner.init(layers),
            inner_fn,
            problem.STEPS,
            sync_every=problem.SYNC_EVERY,
            outer_optimizer=optax.sgd(problem.OUTER_RATE, problem.OUTER_MOMENTUM, nesterov=True),
            **case._asdict(),
        )
    problem.report(directory, case, client.task_id, problem.flat(jax.tree.leaves(final)), local)


def main(directory, cases, address, task):
    for number, case in enumerate(cases):
        job = {"job": f"case-{number}", "task_id": task, "num_tasks": problem.MEMBERS}
        train(directory, problem.Case(*case), coordsvc_client.connect_sync(address, **job))
    print("trained")


if __name__ == "__main__":
    main(Path(sys.argv[1]), json.loads(sys.argv[2]), sys.argv[3], int(sys.argv[4]))
