"""The jobs that are compared."""

from typing import Literal, NamedTuple

WORKERS, SYNC_EVERY = 4, 50
EVALUATE_EVERY = 4 * SYNC_EVERY


class Job(NamedTuple):
    label: str
    method: Literal["train", "diloco", "alone"]
    rate: float
    """AdamW's peak: for each method the best of several, a factor of 2 apart, on other passages."""
    compress: Literal["int8"] | None = None
    kills: bool = False
    stretch: int = 1
    """It makes so many times the steps of the others."""

    @property
    def workers(self) -> int:
        return 1 if self.method == "alone" else WORKERS


SYNCHRONOUS = Job("synchronous train", "train", 0.01)
DILOCO = Job("DiLoCo", "diloco", 0.0025)
KILLS = DILOCO._replace(label="DiLoCo, with kills", kills=True)
UNHARMED = DILOCO._replace(label="DiLoCo, as many steps as with kills")
INT8 = DILOCO._replace(label="DiLoCo, with int8", compress="int8")
ALONE = Job(f"one worker, {WORKERS} times the steps", "alone", 0.005, stretch=WORKERS)
ALONE_BRIEFLY = Job("one worker, the same steps", "alone", 0.005)
JOBS = {
    each.label: each for each in (SYNCHRONOUS, DILOCO, INT8, KILLS, UNHARMED, ALONE, ALONE_BRIEFLY)
}


def kill_step(task: int, steps: int) -> int:
    """Each task dies once, in the middle of a window. The kills are evenly spaced."""
    window = (task + 1) * (steps // SYNC_EVERY) // (WORKERS + 1)
    return window * SYNC_EVERY + SYNC_EVERY // 2
