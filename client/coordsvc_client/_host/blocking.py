"""The bridge between async and blocking code.

Each call is written once, as a coroutine. For a blocking caller it blocks where it would suspend.
"""

import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

_T = TypeVar("_T")


class EventLoopThread(threading.Thread):
    """Runs an event loop of our own. Calls made there suspend, even a blocking client's."""


def run_blocking(coroutine: Coroutine[Any, Any, _T]) -> _T:
    """Runs a coroutine that never suspends."""
    try:
        coroutine.send(None)
    except StopIteration as finished:
        result: _T = finished.value
        return result
    coroutine.close()
    raise TypeError("the blocking client cannot await; give it plain functions, not async ones")
