"""The options of `train` that its rounds depend on."""

from dataclasses import dataclass
from typing import Any, Literal

OnDivergence = Literal["warn", "fail", "heal"]
Join = Literal["blocking", "background"]


@dataclass(frozen=True)
class Options:
    steps: int | None
    seed: int
    save_every: int | None
    step_timeout: float
    first_step_timeout: float
    max_retries: int
    verify_every: int | None
    on_divergence: OnDivergence
    config: Any
    """As JSON gives it back."""
    join: Join = "blocking"
    layouts: dict[str, str] | None = None
    """In a group: where the shards of each leaf lie."""

    def shared(self) -> dict[str, Any]:
        """What every worker of a job must give alike, under the names that messages use."""
        return {
            "the training method": "train",
            "steps": self.steps,
            "seed": self.seed,
            "checkpoints' every": self.save_every,
            "verify_every": self.verify_every,
            "on_divergence": self.on_divergence,
            "config": self.config,
            **({} if self.layouts is None else {"the state's sharding": self.layouts}),
        }
