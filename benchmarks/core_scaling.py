"""Does the core's work for one arrival stay the same as the job grows?

Drives the core directly, with no gRPC, and prints CPU time an arrival beside the smallest job's.
"""

import gc
import time

from coordsvc.core import Coordinator, Link, Received, Timing
from coordsvc_proto.messages import Barrier, BeginLoop, Call, DropOut, Hello

SIZES = (100, 1_000, 10_000, 100_000)
ARRIVALS = 400_000


def microseconds_per_arrival(size: int, churn: bool) -> float:
    core = Coordinator(Timing(), "benchmark", 0.0, {})
    last_call = dict.fromkeys(range(size), 0)

    def call(task: int, request: Barrier | BeginLoop | DropOut) -> int:
        acks = (last_call[task],)
        last_call[task] += 1
        effects = core.handle(Received(Link(task, 0), Call(last_call[task], request, acks)), 0.0)
        return sum(len(send.to) for send in effects.sends)

    for task in range(size):
        hello = Hello("job", task, task.to_bytes(16), num_tasks=size)
        core.handle(Received(Link(task, 0), hello), 0.0)
        call(task, BeginLoop())
    gc.collect()
    rounds, started = ARRIVALS // (2 * size), time.process_time()
    for number in range(1, rounds + 1):
        absent = number * 7919 % size if churn else None
        if absent is not None:
            call(absent, DropOut())
        end_loop, begin_loop = Barrier(number, "end_loop", timeout=600), BeginLoop(timeout=600)
        present = [task for task in range(size) if task != absent]
        released = sum(call(task, end_loop) for task in present)
        everyone = present if absent is None else [absent, *present]
        admitted = sum(call(task, begin_loop) for task in everyone)
        assert (released, admitted) == (len(present), size)
    return (time.process_time() - started) / (rounds * 2 * size) * 1e6


if __name__ == "__main__":
    print(f"{'tasks':>8}  {'steady':>16}  {'one task rejoins each round':>28}")
    smallest = None
    for size in SIZES:
        costs = [microseconds_per_arrival(size, churn) for churn in (False, True)]
        smallest = smallest or costs
        cells = [f"{a:.1f} µs ({a / b:.2f}x)" for a, b in zip(costs, smallest, strict=True)]
        print(f"{size:>8,}  {cells[0]:>16}  {cells[1]:>28}")
