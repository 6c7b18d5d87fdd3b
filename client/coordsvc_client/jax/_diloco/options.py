"""The settings of `train_diloco`, and the rules that they must keep."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from coordsvc_client.jax._lockstep.options import Options, Wording

Compress = Literal["bfloat16", "int8"]
Pace = Literal["equal", "adaptive"]

_SAME_OUTER_STEP = (
    "Give every worker the same outer_optimizer, the same release of JAX and the same kind of "
    "device, and shard params alike; pass config= to have settings compared"
)


@dataclass(frozen=True, kw_only=True)
class DilocoOptions(Options):
    wording: ClassVar[Wording] = Wording(
        retry="the window from step {} goes on in a new round",
        slow_replay="raise sync_every, or set compress",
        wrong_replay=_SAME_OUTER_STEP,
        divergence=_SAME_OUTER_STEP,
    )
    replays_compile: ClassVar[bool] = False

    sync_every: int
    fragments: int = 1
    delay: int = 0
    alpha: float = 0.0
    compress: Compress | None = None
    pace: Pace = "equal"
    leaves: dict[str, str] | None = None
    """The dtype and shape of each. Members that start alike copy nothing that would show these."""

    @property
    def stride(self) -> int:
        return self.sync_every // self.fragments

    def fragment_at(self, step: int) -> int:
        """The one that is served by the window with that step in it."""
        return step // self.stride % self.fragments

    def broken_rule(self) -> str | None:
        assert self.steps is not None
        window = f"a window, which is sync_every / fragments = {self.stride} steps"
        if self.sync_every % self.fragments:
            fitting = _next_multiple(self.sync_every, self.fragments)
            return (
                f"fragments must divide sync_every, and {self.fragments} does not divide "
                f"{self.sync_every}; try sync_every={fitting}"
            )
        if self.steps % self.stride:
            return (
                f"steps must be a multiple of {window}, and {self.steps} is not; "
                f"try steps={_next_multiple(self.steps, self.stride)}"
            )
        if self.delay >= self.stride:
            return (
                f"delay must be shorter than {window}, and {self.delay} is not; lower delay or "
                "fragments, or raise sync_every"
            )
        return None

    def shared(self) -> dict[str, Any]:
        own = ("sync_every", "fragments", "delay", "alpha", "compress", "pace", "leaves")
        common = super().shared()
        del common["verify_every"], common["on_divergence"]  # The program does not choose them.
        method = {"the training method": "train_diloco"}
        return common | method | {name: getattr(self, name) for name in own}


def _next_multiple(number: int, of: int) -> int:
    return number + -number % of
