"""Interleaves the repeats of rows that are compared, so that a drifting machine favours none."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from benchmarks.results import Repeat, Row, failing_into
from benchmarks.settings import Settings, progress

# A row that has taken this long gets no further repeats, so that a complete run ends in time.
_SECONDS_A_ROW = 18


@dataclass
class Turn:
    rows: Sequence[Row]
    measure: Callable[[], Sequence[Repeat]]
    """Gives one repeat for each of the rows."""
    spent: float = 0.0


def take_turns(turns: Sequence[Turn], settings: Settings, repeats: int) -> None:
    for number in range(settings.repeats(repeats)):
        for turn in reversed(turns) if number % 2 else turns:
            row, began = turn.rows[0], time.monotonic()
            if row.failure or (turn.spent > _SECONDS_A_ROW and not settings.chosen_repeats):
                continue
            with failing_into(*turn.rows):
                for each, repeat in zip(turn.rows, turn.measure(), strict=True):
                    each.repeats.append(repeat)
            turn.spent += (took := time.monotonic() - began)
            progress(
                f"{took:5.1f} s  {row.what}: {row.system}, {row.tasks}, {row.layout} {row.failure}"
            )
