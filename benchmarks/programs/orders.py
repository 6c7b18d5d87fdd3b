"""The lines by which `rounds.Job` directs a process of tasks.

The process says "ready", connects at the first line of input, and says "joined". A further line may
give a number of uses and a `Workload`, and is answered with "passed". Any other names a fact, which
is given as JSON.
"""

import json
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import NoReturn

from benchmarks.systems import Workload


def await_start() -> None:
    print("ready")
    input()


def orders(**facts: Callable[[], object]) -> Iterator[tuple[range, Workload]]:
    print("joined")
    uses = range(0)
    for word, *rest in map(str.split, sys.stdin):
        if word in facts:
            print(word, json.dumps(facts[word]()))
            continue
        uses = range(uses.stop, uses.stop + int(word))
        yield uses, Workload(*rest)
        print("passed")


def die(error: BaseException | None) -> NoReturn:
    """At once, before thousands of other tasks bury the cause under their own complaints."""
    traceback.print_exception(error)
    print(*repr(error).split(), file=sys.stderr)  # The last line goes into the table.
    os._exit(1)
