"""A small perceptron for scikit-learn's handwritten digits.

The data is the UCI "Optical Recognition of Handwritten Digits" set, by E. Alpaydin and C. Kaynak.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from numpy.typing import NDArray
from sklearn.datasets import load_digits

Vector = NDArray[np.float32]

_PIXELS, _HIDDEN, _CLASSES = 64, 96, 10
_BATCH = 64
_TEST_IMAGES = 360
_LEARNING_RATE = 0.1
_MOMENTUM = 0.9


class Model:
    """Its state is one array: the flattened weights, above their momentum."""

    def __init__(self) -> None:
        pixels, labels = load_digits(return_X_y=True)
        random = np.random.default_rng(0)
        order = random.permutation(len(labels))
        self._images, self._labels = (pixels[order] / 16).astype(np.float32), labels[order]
        layers = [
            (random.normal(0, (2 / rows) ** 0.5, (rows, columns)), np.zeros(columns))
            for rows, columns in ((_PIXELS, _HIDDEN), (_HIDDEN, _CLASSES))
        ]
        weights, self._unflatten = ravel_pytree(jax.tree.map(np.float32, layers))
        self.initial_state: Vector = np.stack([weights, np.zeros_like(weights)])
        self._loss_and_gradient = jax.jit(jax.value_and_grad(self._loss))

    def gradient(self, state: Vector, step: int, rank: int) -> tuple[jax.Array, bytes]:
        """The loss and gradient on this worker's batch for this step."""
        batch = np.random.default_rng([step, rank]).integers(
            _TEST_IMAGES, len(self._labels), _BATCH
        )
        loss, gradient = self._loss_and_gradient(state[0], self._images[batch], self._labels[batch])
        return loss, np.asarray(gradient, np.float32).tobytes()

    def apply(self, state: Vector, gradients: list[bytes]) -> Vector:
        mean = np.mean([np.frombuffer(each, np.float32) for each in gradients], axis=0)
        momentum = _MOMENTUM * state[1] + mean
        return np.stack([state[0] - _LEARNING_RATE * momentum, momentum])

    def test_accuracy(self, state: Vector) -> float:
        """On images that no batch contains."""
        guesses = self._logits(jnp.asarray(state[0]), self._images[:_TEST_IMAGES]).argmax(axis=1)
        return float(np.mean(guesses == self._labels[:_TEST_IMAGES]))

    def _logits(self, weights: jax.Array, images: Vector) -> jax.Array:
        (first, first_bias), (second, second_bias) = self._unflatten(weights)
        logits: jax.Array = jax.nn.relu(images @ first + first_bias) @ second + second_bias
        return logits

    def _loss(self, weights: jax.Array, images: Vector, labels: jax.Array) -> jax.Array:
        log_odds = jax.nn.log_softmax(self._logits(weights, images))
        return -jnp.take_along_axis(log_odds, labels[:, None], axis=1).mean()
