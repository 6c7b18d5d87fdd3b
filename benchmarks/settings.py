"""What the command line chose."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Settings:
    directory: Path
    """For results, and for files that must be on a real disk."""
    quick: bool = False
    chosen_sizes: Sequence[int] = ()
    chosen_systems: Sequence[str] = ()
    chosen_repeats: int | None = None
    chosen_seconds: float | None = None

    def sizes(self, full: Sequence[int], quick: Sequence[int]) -> Sequence[int]:
        return self.chosen_sizes or (quick if self.quick else full)

    def repeats(self, full: int) -> int:
        return self.chosen_repeats or (1 if self.quick else full)

    @property
    def seconds(self) -> float:
        """For which one repeat passes barriers."""
        return self.chosen_seconds or (0.5 if self.quick else 1.2)

    def wants(self, system: str) -> bool:
        return not self.chosen_systems or system.startswith(tuple(self.chosen_systems))


def progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
