"""No failure in the background goes unseen."""

import asyncio
import threading

import pytest

from coordsvc.background import Background, alongside, in_executor, start_logged
from coordsvc.chaos.clock import until
from tests.support.harness import PATIENCE


async def fail(error):
    raise error


async def for_ever():
    await asyncio.Event().wait()


async def fail_when_cancelled(error):
    try:
        await for_ever()
    finally:
        raise error


def logged(caplog):
    return [str(each.exc_info[1]) for each in caplog.records]


async def test_the_first_failure_ends_the_block_and_the_rest_are_logged(caplog):
    work = fail(ValueError("first")), fail(OSError("routine")), fail(ValueError("second"))
    with pytest.raises(ValueError, match="first"):
        async with alongside(*work, for_ever(), routine=(OSError,)):
            await for_ever()
    assert logged(caplog) == ["second"]
    assert len(asyncio.all_tasks()) == 1


async def test_a_failure_before_anybody_watches_is_kept():
    background = Background()
    await asyncio.wait([background.start(fail(ValueError("early")))])
    with pytest.raises(ValueError, match="early"):
        await background.run_until(for_ever())


async def test_a_failure_on_the_way_out_is_raised():
    with pytest.raises(ValueError, match="late"):
        async with alongside(fail_when_cancelled(ValueError("late"))):
            await asyncio.sleep(0)


async def test_the_blocks_own_timeout_and_cancellation_pass_through():
    async def block():
        async with alongside(for_ever()):
            await for_ever()

    with pytest.raises(TimeoutError):
        await asyncio.wait_for(block(), 0.001)
    with pytest.raises(TimeoutError, match="its own"):
        await Background().run_until(fail(TimeoutError("its own")))
    assert len(asyncio.all_tasks()) == 1


async def test_a_task_that_is_cancelled_after_it_failed_has_been_logged(caplog):
    await asyncio.wait([task := start_logged(fail(ValueError("alone")))])
    task.cancel()
    assert logged(caplog) == ["alone"]


async def test_a_thread_that_fails_after_its_waiter_has_gone_is_logged(caplog):
    started, abandoned = threading.Event(), threading.Event()

    def work():
        started.set()
        abandoned.wait(PATIENCE)
        raise ValueError("abandoned")

    async with alongside(in_executor(work)):
        assert await until(started.is_set, PATIENCE)
    abandoned.set()
    assert await until(lambda: logged(caplog) == ["abandoned"], PATIENCE)
