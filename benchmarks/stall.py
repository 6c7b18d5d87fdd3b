"""How long do the survivors wait after a worker is killed, or frozen?

Runs three workers at the default timeouts. Worker 0 signals itself in mid-step, and the stall
lasts from then until worker 1 passes that step's barrier.
"""

import os
import re
import signal
import statistics
import subprocess
import sys
import time

import coordsvc_client

COORDSVC = (sys.executable, "-m", "coordsvc")
RUNS = 5


def worker(fault: signal.Signals) -> None:
    with coordsvc_client.connect_sync() as client:
        client.begin_loop()
        if client.task_id == 0:
            while sum(task.waiting_at == "end_loop" for task in client.status().tasks.values()) < 2:
                pass
            print("struck", time.monotonic(), os.getpid(), flush=True)
            os.kill(os.getpid(), fault)
        assert client.barrier("end_loop").departed == (0,)
        print("passed", time.monotonic(), flush=True)


def stall(fault: signal.Signals, told: bool) -> float:
    # Without its launch id, the launcher's report of an exit counts for nothing.
    hide = () if told else ("env", "-u", "COORDSVC_LAUNCH_ID")
    program = (*hide, sys.executable, __file__, fault.name)
    command = (*COORDSVC, "run", "-n", "3", "--max-restarts", "0", "--", *program)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, text=True, **pipes) as launcher:
        seen = {}
        for line in launcher.stdout:
            if found := re.match(r"\[task [01]\] (struck|passed) (\S+)", line):
                seen[found[1]] = float(found[2])
            if len(seen) == 2:
                break
        launcher.kill()
    return seen["passed"] - seen["struck"]


if __name__ == "__main__":
    if sys.argv[1:]:
        sys.exit(worker(signal.Signals[sys.argv[1]]))
    for label, fault, told in [
        ("SIGKILL, told by coordsvc run", signal.SIGKILL, True),
        ("SIGKILL, noticed from the connection", signal.SIGKILL, False),
        ("SIGSTOP", signal.SIGSTOP, False),
    ]:
        stalls = [stall(fault, told) for _ in range(RUNS)]
        spread = f"{min(stalls):.3f} to {max(stalls):.3f}"
        print(f"{label:<38} median {statistics.median(stalls):.3f} s ({spread})")
