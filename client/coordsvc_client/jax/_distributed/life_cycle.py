"""`distributed`: the start and the end of `jax.distributed`, for a job's tasks or a group's."""

import asyncio
import concurrent.futures
import gc
import logging
import math
import socket
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from types import TracebackType
from typing import Any, TypeVar

import jax

from coordsvc_client import (
    Client,
    CoordinationError,
    InvalidRequest,
    SyncClient,
)
from coordsvc_client._host.blocking import run_blocking
from coordsvc_client._host.exits import is_normal_exit
from coordsvc_client.jax._arguments import duration, or_none, own_host
from coordsvc_client.jax._distributed.backend import backend_options
from coordsvc_client.jax._distributed.group_meeting import GroupMeeting
from coordsvc_client.jax._distributed.meeting import Meeting
from coordsvc_client.jax._distributed.sigterm import SharedSigterm
from coordsvc_client.jax._executor import resolved, spawn

_log = logging.getLogger("coordsvc_client.jax")
_T = TypeVar("_T")

_AFTER_AN_ERROR = 10.0  # The others may be stuck in a collective that this task will never join.
_BRIEFLY = 5.0
_SERVICE_LINGERS = 5.0  # For the calls of processes that are still connected.
_A_YEAR = 365 * 86400
# Without it, JAX's shutdown is a barrier of all processes, and aborts them if one is dead.
_RECOVERABLE = {"jax_enable_recoverability": True}


def distributed(
    client: Client | SyncClient,
    backend: str | None = None,
    *,
    timeout: float | None = 600,
    shutdown_timeout: float | None = 300,
) -> "Distributed":
    """Makes the job's tasks one JAX runtime, for the length of a block.

    In a job with groups, each group is one. If one of its processes fails, restarts or is left
    behind, the others then exit with status 75, so that the group restarts as one.

    Use `async with` for the client of `connect`, and `with` for that of `connect_sync`. `backend`
    is "gloo", or a list by device such as "cpu:gloo,cuda:nccl". `timeout` bounds the wait for the
    other tasks on the way in, and `shutdown_timeout` that on the way out.
    """
    if not isinstance(client, Client | SyncClient):
        raise InvalidRequest(f"distributed takes the client of connect, not {client!r:.60}")
    if client.task_id is None:
        raise InvalidRequest("an observer is no JAX process; connect with a task id")
    return Distributed(
        client,
        backend_options(backend) | _RECOVERABLE,
        duration(timeout, "timeout"),
        duration(shutdown_timeout, "shutdown_timeout"),
    )


class Distributed:
    """What `distributed` returns. Under `with`, its coroutines never suspend."""

    def __init__(
        self, client: Any, options: dict[str, Any], timeout: float, shutdown_timeout: float
    ) -> None:
        self._client = client
        self._blocking = isinstance(client, SyncClient)
        self._options = options
        self._timeout = timeout
        self._shutdown_timeout = shutdown_timeout
        self._held = ExitStack()
        self._rank: int = client.group_rank if client.group_size > 1 else client.task_id
        self._meeting: Meeting | GroupMeeting | None = None
        self._start: Future[None] | None = None

    def __enter__(self) -> None:
        if not self._blocking:
            raise TypeError("with the client of connect, write `async with distributed(client):`")
        run_blocking(self._enter())

    def __exit__(self, kind: object, error: BaseException | None, _: TracebackType | None) -> None:
        run_blocking(self._leave(error))

    async def __aenter__(self) -> None:
        if self._blocking:
            raise TypeError("with the client of connect_sync, write `with distributed(client):`")
        await self._enter()

    async def __aexit__(
        self, kind: object, error: BaseException | None, _: TracebackType | None
    ) -> None:
        await self._leave(error)

    async def _enter(self) -> None:
        if jax.distributed.is_initialized():
            raise InvalidRequest(
                "jax.distributed is initialized already; leave its start and end to distributed()"
            )
        client = self._client
        (self._meeting, size), self._start = await self._new_meeting(), None
        try:
            for name, value in self._options.items():
                if name in jax.config.values:
                    self._held.callback(jax.config.update, name, jax.config.values[name])
                    jax.config.update(name, value)
            sigterm = SharedSigterm(lambda: client.preemption_notice is not None)
            self._held.callback(sigterm.close)
            if self._rank == 0:
                address = self._reserve_address()
                await self._meeting.invite(address, self._timeout)
            else:
                address = await self._meeting.join(self._timeout)
            self._start = spawn("coordsvc-jax", lambda: self._initialize(address, size, sigterm))
            await self._result(self._start, math.inf)
        except BaseException as error:
            await self._leave(error)
            raise

    async def _new_meeting(self) -> tuple[Meeting | GroupMeeting, int]:
        """And the number of processes."""
        client = self._client
        if client.group_size > 1:
            inner = client._inner if self._blocking else client
            meeting = GroupMeeting(inner, self._sleep, self._result)
            self._held.callback(meeting.close)
            return meeting, client.group_size
        size = (await resolved(client.status())).num_tasks
        if client.task_id >= size:
            raise InvalidRequest(
                f"jax.distributed cannot grow, and task {client.task_id} is beyond the job's "
                f"num_tasks of {size}; raise that, or use train"
            )
        return Meeting(client, size, self._sleep), size

    def _reserve_address(self) -> str:
        host = own_host(self._client)
        try:
            family, kind, _, _, local = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
            # Bound but not listening, it keeps the port from others, and lets JAX's gRPC have it.
            holder = self._held.enter_context(socket.socket(family, kind))
            for option in (socket.SO_REUSEADDR, socket.SO_REUSEPORT):
                holder.setsockopt(socket.SOL_SOCKET, option, 1)
            holder.bind(local)
        except (OSError, UnicodeError) as error:
            raise InvalidRequest(
                f"JAX's service cannot listen on {host!r}: {error}; "
                "set COORDSVC_DATA_HOST to an address of this machine"
            ) from None
        numeric, port = holder.getsockname()[:2]
        return f"[{numeric}]:{port}" if ":" in numeric else f"{numeric}:{port}"

    def _initialize(self, address: str, size: int, sigterm: SharedSigterm) -> None:
        jax.distributed.initialize(
            address,
            size,
            self._rank,
            cluster_detection_method="deactivate",
            initialization_timeout=math.ceil(min(self._timeout, _A_YEAR)),
            coordinator_bind_address=address,  # JAX's default is every interface.
        )
        sigterm.take_back()

    async def _leave(self, error: BaseException | None) -> None:
        """Logs what goes wrong, so that `error` is what the caller sees."""
        assert self._meeting is not None
        if isinstance(self._meeting, GroupMeeting):
            self._meeting.mates.leave(error)
            if self._rank and not is_normal_exit(error):
                # The first process is about to end, and JAX would abort this one in mid-shutdown.
                _disown()
                self._held.close()
                return
        timeout = self._shutdown_timeout
        if not is_normal_exit(error):
            timeout = min(timeout, _AFTER_AN_ERROR)
        deadline = time.monotonic() + timeout
        with self._held:
            try:
                if self._start is not None and self._meeting.has_guests:
                    await self._see_off(self._meeting, timeout)
            finally:
                await self._stop(max(deadline - time.monotonic(), _BRIEFLY), error)
            with suppress(CoordinationError, TimeoutError):
                if self._rank != 0:
                    await self._bounded(self._meeting.say_goodbye, _BRIEFLY)
                if self._start is not None and is_normal_exit(error):
                    await self._bounded(self._meeting.share_any_notice, _BRIEFLY)

    async def _see_off(self, meeting: Meeting | GroupMeeting, timeout: float) -> None:
        """JAX aborts a process whose service goes away, so task 0 leaves last."""
        try:
            late = await self._bounded(lambda: meeting.see_off(timeout), timeout + _BRIEFLY)
        except TimeoutError:
            _log.warning("stopping JAX's service, since the coordinator does not say who uses it")
        except CoordinationError:
            await self._sleep(min(timeout, _BRIEFLY))  # The others are hearing the same news.
        else:
            if late:
                _log.warning(
                    "after %g s, tasks %s are still inside distributed(), and JAX will abort "
                    "them; if they had more to do, raise shutdown_timeout",
                    *(timeout, late),
                )

    async def _stop(self, timeout: float, error: BaseException | None) -> None:
        if (start := self._start) is None:
            return
        if self._rank == 0:
            timeout += _SERVICE_LINGERS
        try:
            await self._result(spawn("coordsvc-jax", lambda: _shut_down(start)), timeout)
        except Exception as failure:
            cause = f"it took over {timeout:g} s" if isinstance(failure, TimeoutError) else failure
            # With the traceback, since JAX may yet abort this process before Python prints it.
            _log.warning("jax.distributed did not shut down: %s", cause, exc_info=error)
            _disown()

    async def _bounded(self, call: Callable[[], Any], timeout: float) -> Any:
        """A call of the client's would wait out a coordinator's absence."""
        if self._blocking:
            return await self._result(spawn("coordsvc-call", lambda: run_blocking(call())), timeout)
        return await asyncio.wait_for(call(), or_none(timeout))

    async def _result(self, work: Future[_T], timeout: float) -> _T:
        try:
            if self._blocking:
                return work.result(or_none(timeout))
            waiting = asyncio.shield(asyncio.wrap_future(work))
            return await asyncio.wait_for(waiting, or_none(timeout))
        except BaseException as error:
            if not (work.done() and work.exception() is error):
                work.add_done_callback(_log_late_failure)
            raise

    async def _sleep(self, seconds: float) -> None:
        if self._blocking:
            time.sleep(seconds)
        else:
            await asyncio.sleep(seconds)


def _log_late_failure(work: Future[Any]) -> None:
    """A call of the client's that has been given up on fails as a matter of course."""
    if not isinstance(error := work.exception(), CoordinationError | None):
        _log.error("jax.distributed failed after the wait for it had ended", exc_info=error)


def _shut_down(start: Future[None]) -> None:
    from jax.extend.backend import clear_backends

    concurrent.futures.wait([start])  # JAX's start cannot be interrupted.
    jax.distributed.shutdown()
    with suppress(AttributeError):  # JAX keeps these, and would build its next backend from them.
        state = jax._src.distributed.global_state
        state.process_id, state.num_processes, state.coordinator_address = 0, 1, None
    if start.exception() is None:
        clear_backends()  # They hold the devices, and Gloo's ports and threads.
        gc.collect()  # A backend and its devices refer to each other.


def _disown() -> None:
    """Or JAX would wait for the same shutdown again at exit. It has no public way to give up."""
    with suppress(AttributeError):
        state = jax._src.distributed.global_state
        state.client = state.preemption_sync_manager = None
