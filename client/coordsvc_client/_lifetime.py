"""Entering and leaving `connect`'s block."""

import asyncio
import traceback
from collections.abc import Callable
from typing import Protocol

from coordsvc_client._client import Incarnation
from coordsvc_client._errors import JobFinished, Preempted
from coordsvc_client._host.exits import is_normal_exit
from coordsvc_client._session.waiters import Waiter
from coordsvc_proto import checks
from coordsvc_proto import messages as m

BRIEFLY = 1.0
"""How long leaving waits for anything but the acknowledgement of being done."""


class Transport(Protocol):
    """Keeps a session connected."""

    def start(self) -> None: ...

    def close(self, on_closed: Callable[[], None]) -> None: ...


async def enter(incarnation: Incarnation, transport: Transport) -> None:
    caller = incarnation.caller
    waiter = caller.new_waiter()
    caller.session.on_first_word = waiter.deliver
    try:
        transport.start()
        caller.expect(await waiter.wait() or m.CLOSED, m.Done)
    except BaseException:
        await _close(incarnation, transport)
        raise


async def leave(
    incarnation: Incarnation, transport: Transport, error: BaseException | None
) -> None:
    """Tells the coordinator how the block ended. May raise an error in place of `error`."""
    caller = incarnation.caller
    if caller.forked:
        return  # The parent's part in the job is not this process's to end.
    error = _gist(error)
    reason = _reason(incarnation, error)
    try:
        drained = caller.new_waiter()
        if incarnation.reporter.call_when_drained(_waking(drained)):
            await drained.wait(BRIEFLY)
        waiter = caller.new_waiter()
        text = _describe(error) if error and reason is m.LeaveReason.FAILED else ""
        last_round = incarnation.barriers.before_leaving()
        caller.session.submit(m.Leave(reason, text, last_round), waiter.deliver)
        answer = await waiter.wait(None if reason is m.LeaveReason.DONE else BRIEFLY)
    finally:
        await _close(incarnation, transport)
    if reason is m.LeaveReason.FAILED or isinstance(error, Preempted | JobFinished):
        return
    if (
        isinstance(answer, m.Error)
        and answer.code is not m.ErrorCode.LEFT
        and not caller.told_of_end
    ):
        caller.expect(answer, m.Done)  # A program must not exit as if all had gone well.
    if reason is m.LeaveReason.PREEMPTED and not caller.told_of_end:
        raise Preempted(
            "this task left before the end of its loop, after a preemption notice; "
            "exit with a failure, to be restarted"
        )


def _gist(error: BaseException | None) -> BaseException | None:
    """The one exception that a group stands for, if there is such."""
    if not isinstance(error, BaseExceptionGroup):
        return error
    parts = [_gist(each) for each in error.exceptions]
    if len(failures := [each for each in parts if not is_normal_exit(each)]) > 1:
        return error
    finished = [each for each in parts if isinstance(each, JobFinished)]
    preempted = [each for each in parts if isinstance(each, Preempted)]
    return (failures or finished or preempted or parts)[0]


def _reason(incarnation: Incarnation, error: BaseException | None) -> m.LeaveReason:
    if not is_normal_exit(error):
        return m.LeaveReason.FAILED
    barriers = incarnation.barriers
    if barriers.loop_ran_to_end or isinstance(error, JobFinished):
        return m.LeaveReason.DONE
    listed = barriers.round is not None and bool(barriers.round.news.preempted)
    if listed or incarnation.notice is not None or isinstance(error, Preempted):
        return m.LeaveReason.PREEMPTED
    return m.LeaveReason.DONE


def _describe(error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt):
        return "interrupted by Ctrl-C"
    if isinstance(error, asyncio.CancelledError):  # Which asyncio.run makes of Ctrl-C, too.
        return "interrupted by Ctrl-C or a cancellation"
    return checks.clip_error("".join(traceback.format_exception_only(error)).strip())


def _waking(waiter: Waiter) -> Callable[[], None]:
    return lambda: waiter.deliver(m.Done())


async def _close(incarnation: Incarnation, transport: Transport) -> None:
    incarnation.caller.session.end(m.CLOSED)
    closed = incarnation.caller.new_waiter()
    transport.close(_waking(closed))
    await closed.wait(BRIEFLY)
