"""Runs the FSDP example, and kills or freezes itself at the points that the test has armed.

Each file in the test's armed/ is named "TURN SIGNAL POINT RANK". They fire in turn, each
once the job has recovered from the last, and move to fired/ with the step at which they did.
"""

import os
import runpy
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import coordsvc_client.jax
from coordsvc_client.jax._accumulate import Accumulator
from coordsvc_client.jax._checkpoint.format import boxes
from coordsvc_client.jax._mesh import copy, senders

HOME, EXAMPLE = (
    Path(os.environ["HOME_OF_THE_TEST"]),
    Path(__file__).parents[3] / "examples" / "fsdp",
)
TASK, GROUPS = int(os.environ["COORDSVC_TASK_ID"]), int(os.environ["COORDSVC_NUM_TASKS"]) // 2
step = None
"""The latest that this process has begun."""


def due(point):
    """The armed file, if it is for this point and this process's rank."""
    armed = min((HOME / "armed").iterdir(), default=None)
    if armed is None or armed.name.split()[2:] != [point, str(TASK % 2)]:
        return None
    last = max((int(each.name.split()[-1]) for each in (HOME / "fired").iterdir()), default=0)
    has_recovered = step and step.world_size == GROUPS and step.index > last + 2
    return armed if has_recovered or point == "copy" else None


def pass_point(point):
    if armed := due(point):
        with suppress(FileNotFoundError):  # Another group's process was first.
            index = step.index if step and not step.replaying else int(marked("step"))
            armed.rename(HOME / "fired" / f"{armed.name} {TASK} {index}")
            os.kill(os.getpid(), signal.Signals[armed.name.split()[1]])


def mark(name, value):
    (draft := HOME / f"{name}.{TASK}.draft").write_text(str(value))
    draft.rename(HOME / name)


def marked(name):
    with suppress(FileNotFoundError):
        return (HOME / name).read_text()


def watch(owner, name, point, nth_call):
    function, calls = getattr(owner, name), [0]

    def watched(*arguments):
        calls[0] += 1
        if calls[0] % nth_call == 0:
            pass_point(point)
        return function(*arguments)

    setattr(owner, name, watched)


def call_gradient(accumulator, *arguments, call=Accumulator._call):
    """The victim waits until its mate has launched a computation that needs it."""
    if due("collective"):
        while marked(f"launching {TASK ^ 1}") != str(step.index):
            time.sleep(0.01)
        time.sleep(0.2)
        pass_point("collective")
    mark(f"launching {TASK}", step.index)
    return call(accumulator, *arguments)


def train_sync(client, state, step_fn, *arguments, train=coordsvc_client.jax.train_sync, **options):
    alone_since = []

    def paced(state, current):
        """The others make a whole step without the victim, and then wait for it to come back."""
        global step
        step = current
        if not step.replaying:
            mark("step", step.index)
            alone_since[:] = (alone_since or [step.index]) if step.world_size < GROUPS else []
            while alone_since and step.index > alone_since[0] and not all_are_back():
                time.sleep(0.1)
            pass_point("step")
        return step_fn(state, step)

    def all_are_back():
        tasks = client.status().tasks.values()
        return all(each.state == "synced" or each.waiting_at == "begin_loop" for each in tasks)

    return train(client, state, paced, *arguments, **options)


watch(senders.InlineSender, "fill", "sum", 2)
watch(copy, "empty", "copy", 4)
watch(boxes, "bytes_of", "save", 4)
Accumulator._call, coordsvc_client.jax.train_sync = call_gradient, train_sync
sys.path.insert(0, str(EXAMPLE))
runpy.run_path(str(EXAMPLE / "elastic.py"))
