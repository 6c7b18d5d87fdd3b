"""A worker of one short job after another, with each way to join in turn: TURNS."""

import json
import sys
import time
from itertools import pairwise
from typing import Any

import coordsvc_client
from benchmarks.programs.goodput import model, trainer
from coordsvc_client.jax import SyncStep, train_sync

_WARM_UP_STEPS, _TIMED_STEPS = 4, 8


def main(turns: int) -> None:
    states, began = [model.initial_state()], []
    times: dict[str, list[list[float]]] = {"blocking": [], "background": []}

    def timing(state: Any, step: SyncStep) -> Any:
        began.append(time.perf_counter())
        return trainer.step_fn(state, step)

    for turn in range(turns):
        join: Any
        for join in sorted(times, reverse=turn % 2 == 1):
            began.clear()
            with coordsvc_client.connect_sync(job=f"{join}-{turn}") as client:
                steps = _WARM_UP_STEPS + _TIMED_STEPS + 1
                states.append(train_sync(client, states.pop(), timing, steps, join=join))
            times[join].append([end - start for start, end in pairwise(began[_WARM_UP_STEPS:])])
    print("times", json.dumps(times))


if __name__ == "__main__":
    main(int(sys.argv[1]))
