"""Kills or freezes one of three workers in mid-step, and times the wait of the other two."""

import json
import signal
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.processes import Child, Processes, is_running, require
from benchmarks.systems import System

TASKS = 3
# Lets the survivors reach the barrier.
_SETTLE = 0.1


@dataclass(frozen=True)
class Strike:
    system: System
    heartbeat: float | None = None
    """A peer's timeout, if not its default."""
    grace: float | None = None
    """coordsvc's, if not its default."""
    launched: bool = False
    relayed: bool = False
    fault: signal.Signals = signal.SIGKILL
    soak: float = 0.0
    """For how long the job runs first."""


class Trial:
    """Once started, it needs no attention, so trials that mostly wait can overlap."""

    def __init__(self, processes: Processes, strike: Strike, delay: float, mark: Path) -> None:
        self._mark = mark
        plan = {"heartbeat": strike.heartbeat, "soak": strike.soak, "delay": _SETTLE + delay}
        text = json.dumps(plan | {"signal": strike.fault, "mark": str(mark)})
        worker = ("-m", "benchmarks.programs.survivor", strike.system.module, text)
        if strike.launched:
            relay = ["--relay", "--address", processes.serve().address()] if strike.relayed else []
            workers = [processes.launch(TASKS, "--max-restarts=0", *relay, worker=worker)] * TASKS
        else:
            shared = {
                "COORDSVC_ADDRESS": _serve(processes, strike),
                "COORDSVC_NUM_TASKS": str(TASKS),
            }
            workers = [
                processes.python(*worker, COORDSVC_TASK_ID=str(task), **shared)
                for task in range(TASKS)
            ]
            workers[0].killed = True
        for each in workers:
            each.expect("joined")
        self._survivors: list[Child] = workers[1:]

    def stall(self) -> float:
        """From the fault until the last survivor is through the barrier."""
        times, counts = zip(*(x.expect("passed").split() for x in self._survivors), strict=True)
        struck, _, victim = self._mark.read_text().partition(" ")
        alive = not struck or float(struck) > min(map(float, times))
        require(not alive and set(counts) == {str(TASKS - 1)}, "a live task was taken for dead")
        require(not is_running(int(victim)), "the fault did not fire")
        return max(map(float, times)) - float(struck)


@contextmanager
def trial(strike: Strike, delay: float, patience: float, hogs: int = 0) -> Iterator[Trial]:
    """`delay` moves the fault within the heartbeat's period, and `hogs` processes compete."""
    with tempfile.NamedTemporaryFile() as mark, Processes(patience) as processes:
        started = Trial(processes, strike, delay, Path(mark.name))
        for _ in range(hogs):
            processes.python("-c", "while True: pass")
        yield started


def _serve(processes: Processes, strike: Strike) -> str:
    if not strike.system.is_ours:
        arguments = json.dumps([TASKS, strike.heartbeat])
        return processes.program(
            "peer", strike.system.module, "serve_survivors", arguments
        ).address()
    flags = () if strike.grace is None else ("--reconnect-grace", strike.grace)
    address = processes.serve(*flags).address()
    return processes.relay(address).address() if strike.relayed else address
