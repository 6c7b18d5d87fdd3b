"""`connect` and `connect_sync`."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from types import TracebackType
from typing import TYPE_CHECKING, Literal, NoReturn, ParamSpec

from coordsvc_client import _arguments as arguments
from coordsvc_client import _lifetime
from coordsvc_client._blocking import SyncClient
from coordsvc_client._client import Client, Incarnation
from coordsvc_client._errors import InvalidRequest
from coordsvc_client._host import signals
from coordsvc_client._host.blocking import run_blocking
from coordsvc_client._host.schedulers import Identity, identify
from coordsvc_client._session.caller import Caller
from coordsvc_client._session.route import RoutedSession
from coordsvc_client._session.transport import GrpcTransport
from coordsvc_client._session.waiters import AsyncWaiter, Waiter, blocking_clients_waiter
from coordsvc_proto.messages import NONCE_BYTES, Hello
from coordsvc_proto.net.address import Address
from coordsvc_proto.net.credentials import TLS, Credentials, client_credentials
from coordsvc_proto.net.environment import Environment

if TYPE_CHECKING:
    from coordsvc_client._host.probe import Probe

_P = ParamSpec("_P")


@dataclass(frozen=True, repr=False)
class _Settings:
    addresses: list[Address]
    hello: Hello
    preemption_signal: signal.Signals | None
    connect_timeout: float | None
    credentials: Credentials
    probe_path: str | None


class _Block:
    """One pass through `connect`'s block."""

    def __init__(self, settings: _Settings, new_waiter: Callable[[], Waiter]) -> None:
        self._signal = settings.preemption_signal
        self._new_waiter = new_waiter
        self._settings = settings
        self._held = ExitStack()
        self._entered: tuple[Incarnation, GrpcTransport] | None = None

    async def enter(self) -> Incarnation:
        if self._entered is not None:
            raise InvalidRequest("this connection has been entered before; call connect again")
        settings = self._settings
        hello = replace(settings.hello, nonce=os.urandom(NONCE_BYTES))
        session = RoutedSession(hello, time.monotonic)
        incarnation = Incarnation(Caller(session, self._new_waiter), time.monotonic)
        transport = GrpcTransport(
            session, settings.addresses, settings.connect_timeout, settings.credentials
        )
        incarnation.encrypted = settings.credentials.tls is not None
        self._entered = (incarnation, transport)
        if hello.launch_id:
            signals.show_stacks_when_asked()
        with ExitStack() as held:
            if self._signal is not None:
                with arguments.checked:
                    held.callback(signals.listen(self._signal, incarnation.notify_preemption))
            probe = incarnation.probe = self._open_probe(held)
            await _lifetime.enter(incarnation, transport)
            if probe is not None:
                probe.attach(incarnation.caller)
            self._held = held.pop_all()
        return incarnation

    async def leave(self, error: BaseException | None) -> None:
        assert self._entered is not None
        with self._held:
            await _lifetime.leave(*self._entered, error)

    def _open_probe(self, held: ExitStack) -> "Probe | None":
        settings = self._settings
        if settings.probe_path is None or settings.hello.task_id is None:
            return None
        from coordsvc_client._host.probe import Probe

        address = ",".join(map(str, settings.addresses))
        probe = Probe(settings.probe_path, settings.hello, address, self._signal)
        held.callback(probe.close)
        return probe


def _misuse(hint: str) -> Callable[..., NoReturn]:
    def refuse(*_: object) -> NoReturn:
        raise TypeError(hint)

    return refuse


class Connection:
    """What `connect` returns. Use it with `async with`."""

    def __init__(self, settings: _Settings) -> None:
        self._settings = settings
        self._block = _Block(settings, AsyncWaiter)

    async def __aenter__(self) -> Client:
        return Client(await self._block.enter())

    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        await self._block.leave(error)

    if not TYPE_CHECKING:  # Type checkers must go on refusing these.
        __enter__ = __exit__ = __await__ = _misuse(
            "connect() works only as `async with connect() as client:`; "
            "in blocking code, write `with connect_sync() as client:`"
        )


class SyncConnection:
    """What `connect_sync` returns. Use it with `with`."""

    def __init__(self, settings: _Settings) -> None:
        self._block = _Block(settings, blocking_clients_waiter)

    def __enter__(self) -> SyncClient:
        return SyncClient(run_blocking(self._block.enter()))

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        run_blocking(self._block.leave(error))

    if not TYPE_CHECKING:
        __aenter__ = __aexit__ = __await__ = _misuse(
            "connect_sync() works only as `with connect_sync() as client:`; "
            "in async code, write `async with connect() as client:`"
        )


def connect(
    address: str | None = None,
    *,
    job: str | None = None,
    task_id: int | None = None,
    num_tasks: int | None = None,
    min_tasks: int | None = None,
    max_tasks: int | None = None,
    group_size: int | None = None,
    observer: bool = False,
    recoverable: bool = True,
    metadata: bytes = b"",
    preemption_signal: int | str | None = None,
    connect_timeout: float | None = 600,
    token: str | None = None,
    tls: TLS | Literal[False] | None = None,
) -> Connection:
    """Joins a job for the length of a `with` block.

    What is left out comes from the COORDSVC_* variables, then from Slurm, Open MPI, Kubernetes or
    torchrun. `connect_timeout` bounds the first connection and each outage. Leaving the block by
    an exception fails this task; leaving it normally means that the task is done.

    With a `group_size`, each run of so many task ids is admitted, and drops out, as one.
    """
    environment = Environment(os.environ)
    with arguments.checked:
        given = Identity(
            job,
            arguments.optional_integer(task_id, "task_id"),
            arguments.optional_integer(num_tasks, "num_tasks"),
            arguments.optional_integer(min_tasks, "min_tasks"),
            arguments.optional_integer(max_tasks, "max_tasks"),
            arguments.optional_integer(group_size, "group_size"),
        )
        identity = identify(given, environment, observer=observer)
        assert identity.job is not None
        hello = Hello(
            identity.job,
            identity.task_id,
            nonce=bytes(NONCE_BYTES),
            num_tasks=identity.num_tasks,
            min_tasks=identity.min_tasks,
            max_tasks=identity.max_tasks,
            unrecoverable=not recoverable,
            metadata=arguments.data(metadata, "metadata"),
            launch_id=environment.text("COORDSVC_LAUNCH_ID") or "",
            group_size=1 if identity.group_size is None else identity.group_size,
        )
        settings = _Settings(
            environment.addresses(address),
            hello,
            None if preemption_signal is None else signals.parse_signal(preemption_signal),
            arguments.seconds(connect_timeout, "connect_timeout"),
            client_credentials(environment, token, tls),
            environment.text("COORDSVC_PROBE"),
        )
    return Connection(settings)


def _blocking_twin(make: Callable[_P, Connection]) -> Callable[_P, SyncConnection]:
    def connect_sync(*args: _P.args, **kwargs: _P.kwargs) -> SyncConnection:
        """`connect`, blocking: the same arguments, and a client with the same methods."""
        return SyncConnection(make(*args, **kwargs)._settings)

    connect_sync.__qualname__ = "connect_sync"
    connect_sync.__wrapped__ = make  # type: ignore[attr-defined]  # For help() and signature().
    return connect_sync


connect_sync = _blocking_twin(connect)
