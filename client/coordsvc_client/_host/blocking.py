"""The bridge between async and blocking code.

Each call is written once, as a coroutine. For a blocking caller it blocks where it would suspend.
"""

from collections.abc import Coroutine
from typing import Any, TypeVar

_T = TypeVar("_T")


def run_blocking(coroutine: Coroutine[Any, Any, _T]) -> _T:
    """Runs a coroutine that never suspends."""
    try:
        coroutine.send(None)
    except StopIteration as finished:
        result: _T = finished.value
        return result
    coroutine.close()
    raise TypeError("the blocking client cannot await; give it plain functions, not async ones")
