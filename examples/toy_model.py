"""What the examples train: a linear regression, with its checkpoints in a directory."""

import os
from contextlib import suppress
from pathlib import Path

import jax
import numpy as np

TRUE_WEIGHTS = np.array([2, -3, 0.5], np.float32)
INITIAL_WEIGHTS = np.zeros(3, np.float32)


@jax.jit
@jax.value_and_grad
def _loss(weights: jax.Array, inputs: jax.Array) -> jax.Array:
    return ((inputs @ weights - inputs @ TRUE_WEIGHTS) ** 2).mean()


def gradient(weights: np.ndarray, step: int, rank: int) -> tuple[jax.Array, bytes]:
    """The loss and the gradient on one worker's batch."""
    inputs = np.random.default_rng([step, rank]).normal(size=(32, 3)).astype(np.float32)
    loss, grad = _loss(weights, inputs)
    return loss, np.asarray(grad).tobytes()


def apply(weights: np.ndarray, gradients: list[bytes]) -> np.ndarray:
    return weights - 0.05 * np.mean([np.frombuffer(each, np.float32) for each in gradients], axis=0)


class Checkpoints:
    def __init__(self, directory: str) -> None:
        self.directory = Path(directory)
        self.directory.mkdir(parents=True, exist_ok=True)

    def latest_step(self) -> int:
        return max((int(path.stem) for path in self.directory.glob("*.npy")), default=0)

    def restore(self, step: int) -> np.ndarray:
        return np.load(self.directory / f"{step}.npy") if step else INITIAL_WEIGHTS

    def save_once(self, weights: np.ndarray, step: int) -> None:
        """Atomic, and the first writer wins: a frozen worker that wakes up replaces nothing."""
        draft = self.directory / f"{os.urandom(8).hex()}.draft"
        with draft.open("wb") as file:
            np.save(file, weights)
        with suppress(FileExistsError):
            os.link(draft, self.directory / f"{step}.npy")
        draft.unlink()
