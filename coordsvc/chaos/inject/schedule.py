"""Which fault strikes whom, when and for how long. It depends on nothing but its arguments."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

KINDS = (
    "kill",
    "preempt",
    "pause",
    "cut",
    "blackhole",
    "delay",
    "kill-several",
    "kill-all",
    "preempt-all",
    "cut-all",
    "coordinator",
)
RELAY_KINDS = ("kill-relay", "pause-relay")
"""Each strikes the relay of its task."""
DATA_KINDS = ("cut-link", "stall-link", "cut-peers", "stall-peers")
"""Each strikes the data link between its task and one peer, or those with all of its peers."""
_SHORTEST = 0.1


@dataclass(frozen=True)
class Planned:
    gap: float
    """Seconds since the fault before it."""
    kind: str
    tasks: tuple[int, ...]
    seconds: float
    """How long it lasts: a worker's time down, a notice's deadline, or an outage."""
    strength: float
    """From 0 to 1, for a kind that has a second dimension."""


def schedule(
    seed: int,
    kinds: Sequence[str],
    num_tasks: int,
    interval: float,
    reconnect_grace: float,
    heartbeat_timeout: float,
) -> Iterator[Planned]:
    """Endless. Each kind has its turn before any has a second."""
    # Python promises the same numbers in every release only for `random()`.
    roll = random.Random(seed).random
    # About half of the outages outlast the timeout that covers them.
    longest = {"cut": 2 * reconnect_grace, "preempt": 5.0, "delay": 5.0}
    longest |= dict.fromkeys(("pause", "blackhole", *DATA_KINDS), 2 * heartbeat_timeout)
    while True:
        for kind in sorted(sorted(kinds), key=lambda _: roll()):
            action, _, scope = kind.partition("-")
            count = {"all": num_tasks, "several": 2 + int(roll() * (num_tasks - 2))}.get(scope, 1)
            tasks = sorted(range(num_tasks), key=lambda _: roll())[:count]
            seconds = _SHORTEST + roll() * longest.get(kind, longest.get(action, 2.0))
            yield Planned(interval * (0.5 + roll()), kind, tuple(sorted(tasks)), seconds, roll())
