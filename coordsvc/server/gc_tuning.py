"""Keeps Python's collector from making large jobs cost more for each task than small ones."""

import gc
import sys


def collect_in_proportion() -> None:
    """For a process that does nothing but serve.

    Each round makes a few objects a task, which live until its release. At the default thresholds
    that sets off passes over every task's state, round after round, which find nothing.
    """
    least, blocks_at_start = gc.get_threshold()[0], sys.getallocatedblocks()

    def adjust(phase: str, _: object) -> None:
        if phase == "stop":
            # The older generations follow closely, so garbage stays in proportion too.
            gc.set_threshold(least + max(sys.getallocatedblocks() - blocks_at_start, 0) // 4, 1, 1)

    gc.callbacks.append(adjust)
