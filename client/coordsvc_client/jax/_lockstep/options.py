"""What the rounds depend on. The defaults and the wording are those of `train`."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

OnDivergence = Literal["warn", "fail", "heal"]
Join = Literal["blocking", "background"]


@dataclass(frozen=True)
class Wording:
    """The parts of messages that depend on the training method."""

    retry: str = "step {} will be tried again"
    slow_replay: str = "let step_fn skip what it can while step.replaying"
    wrong_replay: str = (
        "The result of step_fn must depend only on the state, on step.index and on the totals of "
        "its sums, also while step.replaying"
    )
    divergence: str = (
        "Whatever differs between workers, such as a learning rate, batch statistics or a counter "
        "outside the state, must not enter the state, and they must shard it alike; pass config= "
        "to have settings compared"
    )


@dataclass(frozen=True)
class Options:
    wording: ClassVar[Wording] = Wording()
    replays_compile: ClassVar[bool] = True
    """Or else a joiner compiles in a rehearsal, while its copy arrives."""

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

    @property
    def stride(self) -> int:
        """The steps that a round makes."""
        return 1

    def after(self, step: int) -> int:
        """Where a round leads that starts at that step."""
        return step - step % self.stride + self.stride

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
