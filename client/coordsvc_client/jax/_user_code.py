"""Calls `step_fn` and its kin from the driver's coroutines."""

import inspect
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from coordsvc_client import InvalidRequest
from coordsvc_client._host.blocking import run_blocking
from coordsvc_client.jax._executor import resolved

_T = TypeVar("_T")


class _Exhausted(Exception):
    """Carries a `StopIteration`, which would leave a coroutine as a `RuntimeError`."""


async def call_async(function: Callable[..., Any], *arguments: Any) -> Any:
    return await resolved(function(*arguments))


async def call_blocking(function: Callable[..., Any], *arguments: Any) -> Any:
    """Only under `run_calling_user_code`."""
    try:
        result = function(*arguments)
    except StopIteration as error:
        raise _Exhausted(error) from None
    if inspect.iscoroutine(result):
        result.close()
        raise InvalidRequest(
            f"the blocking forms of training cannot await {result.__qualname__}; make it a plain "
            "function, or use train, train_ps or train_diloco"
        )
    return result


def run_calling_user_code(coroutine: Coroutine[Any, Any, _T]) -> _T:
    """Runs a coroutine that never suspends. What `call_blocking` calls keeps its exceptions."""
    try:
        return run_blocking(coroutine)
    except _Exhausted as carrier:
        [error] = carrier.args
    raise error
