"""The options of `train` that its rounds depend on."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    steps: int
    seed: int
    save_every: int | None
    step_timeout: float
    first_step_timeout: float
    max_retries: int
