"""What both systems train: a small perceptron, with other data for each member at each step."""

import json
from typing import NamedTuple

import numpy as np

MEMBERS, STEPS, SYNC_EVERY = 3, 48, 12
INNER_RATE, INNER_MOMENTUM = 0.05, 0.5
OUTER_RATE, OUTER_MOMENTUM = 0.7, 0.9
# Layers of one size, so that it is plain which of them a fragment has.
LAYERS, WIDTH = 6, 8


class Case(NamedTuple):
    fragments: int
    delay: int
    alpha: float


def initial_layers():
    """The weights and the bias of each."""
    random = np.random.default_rng(0)
    shapes = ((WIDTH, WIDTH), (WIDTH,))
    return [[random.normal(0, 0.2, x).astype(np.float32) for x in shapes] for _ in range(LAYERS)]


def batch(number):
    inputs = np.random.default_rng([1, number]).normal(size=(4, WIDTH)).astype(np.float32)
    return inputs, np.sin(2 * inputs[:, ::-1])


def loss(layers, inputs, targets, tanh):
    for weights, bias in layers:
        inputs = inputs + tanh(inputs @ weights + bias)
    return ((inputs - targets) ** 2).mean()


def flat(arrays):
    return np.concatenate([np.ravel(each) for each in arrays]).tolist()


def report(directory, case, task, final, local):
    """`final` has the global parameters, and `local` this member's own before each step."""
    (directory / f"{case} {task}").write_text(json.dumps({"global": final, "local": local}))


def reports(directory, case):
    each = [json.loads((directory / f"{case} {task}").read_text()) for task in range(MEMBERS)]
    return {name: np.array([x[name] for x in each]) for name in ("global", "local")}
