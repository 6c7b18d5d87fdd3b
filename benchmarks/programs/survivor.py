"""A worker that passes barriers until one of its job is gone: MODULE PLAN, the latter as JSON.

Task 0 is the victim. It steps for `soak` seconds, stays in one more step for `delay`, writes the
time and its process id to the file `mark`, and sends itself `signal`.
"""

import json
import os
import sys
import time
from importlib import import_module
from pathlib import Path

_STEP = 0.01


def main(
    module: str, heartbeat: float | None, soak: float, delay: float, signal: int, mark: str
) -> None:
    address = os.environ["COORDSVC_ADDRESS"]
    task, tasks = int(os.environ["COORDSVC_TASK_ID"]), int(os.environ["COORDSVC_NUM_TASKS"])
    system = import_module(f"benchmarks.systems.{module}")
    census = system.join_survivor(address, task, tasks, heartbeat)
    while census() < tasks:
        time.sleep(_STEP)
    print("joined")
    end = time.monotonic() + soak
    while (count := census()) == tasks:
        if task == 0 and time.monotonic() > end:
            time.sleep(delay)
            with Path(mark).open("wb", buffering=0) as file:
                file.write(f"{time.monotonic()} {os.getpid()}".encode())
                os.kill(os.getpid(), signal)
        time.sleep(_STEP)
    print("passed", time.monotonic(), count)
    time.sleep(3600)


if __name__ == "__main__":
    main(sys.argv[1], **json.loads(sys.argv[2]))
