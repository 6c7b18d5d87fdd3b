"""`train_ps` and `train_ps_sync`."""

import logging
import os
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import jax

from coordsvc_client import Client, InvalidRequest, SyncClient
from coordsvc_client.jax._arguments import as_json, duration, own_host, whole
from coordsvc_client.jax._arrays.keys import root_key
from coordsvc_client.jax._checkpoints import Checkpoints, checked_checkpoints
from coordsvc_client.jax._executor import AsyncExecutor, Executor
from coordsvc_client.jax._group.mates import check_processes
from coordsvc_client.jax._mesh.port import DataPort
from coordsvc_client.jax._parameter_server.arrays.archive import Archive
from coordsvc_client.jax._parameter_server.arrays.maker import Maker
from coordsvc_client.jax._parameter_server.arrays.model import Model
from coordsvc_client.jax._parameter_server.arrays.program import Call, Program
from coordsvc_client.jax._parameter_server.protocol.placement import holders_of
from coordsvc_client.jax._parameter_server.rounds.driver import Driver, Host
from coordsvc_client.jax._parameter_server.rounds.options import Options
from coordsvc_client.jax._parameter_server.sockets import Sockets
from coordsvc_client.jax._ps_step import PsStep, PsView, SyncPsStep, SyncPsView
from coordsvc_client.jax._table import Table
from coordsvc_client.jax._tracing import tracer_of
from coordsvc_client.jax._user_code import call_async, call_blocking, run_calling_user_code

_log = logging.getLogger("coordsvc_client.jax")
_Params = TypeVar("_Params")

_LOAD_TIMEOUT = 1800.0
_MAX_SERVERS = 1024


async def train_ps(
    client: Client,
    params: _Params,
    grad_fn: Callable[[_Params, PsStep], Awaitable[_Params] | _Params],
    steps: int | None,
    *,
    optimizer: Any,
    servers: int | None = None,
    tables: Mapping[str, Table] | None = None,
    copies: int = 2,
    round_steps: int = 1000,
    max_staleness: int | None = None,
    on_round: Callable[[_Params, PsView], object] | None = None,
    seed: int = 0,
    checkpoints: Checkpoints | None = None,
    step_timeout: float | None = 600,
    max_retries: int = 20,
    data_host: str | None = None,
    config: Any = None,
) -> _Params:
    """Trains asynchronously until each index below `steps` has been applied exactly once.

    The tasks below `servers` hold `params`, the `tables` and their optimizers' state, with each
    shard on `copies` of them. The others run `grad_fn(params, step)` at their own pace, and it
    returns the gradients. Every task gets the final `params`.

    A gradient that would be applied over `max_staleness` updates after its pull is computed again.
    After each `round_steps` indices, one worker calls `on_round(params, view)`, and restarted tasks
    come back in. With `steps=None` only `view.stop()` ends the job.

    The other arguments, and the errors, are those of `train`. Cancelling it drops the task out.
    """
    if not isinstance(client, Client):
        raise InvalidRequest(
            "train_ps takes the client of connect; with connect_sync, use train_ps_sync"
        )
    job = _Job(
        *(grad_fn, steps, optimizer, servers, tables, copies, round_steps, max_staleness),
        *(on_round, seed, checkpoints, step_timeout, max_retries, data_host, config),
    )
    run = job.prepare(client, params, blocking=False)
    del params  # A worker needs only their shapes.
    final: _Params = await run()
    return final


def train_ps_sync(
    client: SyncClient,
    params: _Params,
    grad_fn: Callable[[_Params, SyncPsStep], _Params],
    steps: int | None,
    *,
    optimizer: Any,
    servers: int | None = None,
    tables: Mapping[str, Table] | None = None,
    copies: int = 2,
    round_steps: int = 1000,
    max_staleness: int | None = None,
    on_round: Callable[[_Params, SyncPsView], object] | None = None,
    seed: int = 0,
    checkpoints: Checkpoints | None = None,
    step_timeout: float | None = 600,
    max_retries: int = 20,
    data_host: str | None = None,
    config: Any = None,
) -> _Params:
    """`train_ps`, blocking: for the client of `connect_sync`, and plain functions."""
    if not isinstance(client, SyncClient):
        raise InvalidRequest(
            "train_ps_sync takes the client of connect_sync; with connect, use train_ps"
        )
    job = _Job(
        *(grad_fn, steps, optimizer, servers, tables, copies, round_steps, max_staleness),
        *(on_round, seed, checkpoints, step_timeout, max_retries, data_host, config),
    )
    run = job.prepare(client._inner, params, blocking=True)
    del params
    final: _Params = run_calling_user_code(run())
    return final


@dataclass(frozen=True)
class _Job:
    """The arguments, as they were given."""

    grad_fn: Any
    steps: Any
    optimizer: Any
    servers: Any
    tables: Any
    copies: Any
    round_steps: Any
    max_staleness: Any
    on_round: Any
    seed: Any
    checkpoints: Any
    step_timeout: Any
    max_retries: Any
    data_host: Any
    config: Any

    def prepare(self, client: Client, params: Any, *, blocking: bool) -> Callable[[], Any]:
        if (me := client.task_id) is None:
            raise InvalidRequest("an observer cannot train; connect with a task id")
        if (size := client.group_size) > 1:
            raise InvalidRequest(f"train_ps takes no groups, and group_size is {size}; use train")
        check_processes(client)
        if not callable(self.grad_fn) or not (self.on_round is None or callable(self.on_round)):
            raise InvalidRequest(
                f"grad_fn and on_round must be functions, not {self.grad_fn!r:.60} and "
                f"{self.on_round!r:.60}"
            )
        seed, checkpoints = (
            whole(self.seed, "seed", 0, 2**64 - 1),
            checked_checkpoints(self.checkpoints),
        )
        model = Model(params, self.optimizer, self.tables, _servers(self.servers))
        options, key, tracer = self._options(model, checkpoints), root_key(seed), tracer_of(client)
        shared = _shared(options) | {"seed": seed, "config": as_json(self.config)}
        shared["the model"] = model.description()
        host = own_host(client, self.data_host)
        port = partial(DataPort, host, me, encrypted=client.encrypted, tracer=tracer)
        mine = [
            x
            for x in range(options.servers)
            if me in holders_of(x, options.servers, options.copies)
        ]
        if mine and jax.default_backend() != "cpu":
            _log.warning(
                "task %d is a server, and holds a %s that it does not use; give coordsvc run "
                "--servers %d, or give the servers JAX_PLATFORMS=cpu",
                *(me, jax.default_backend().upper(), options.servers),
            )
        foreground = Executor() if blocking else AsyncExecutor()
        archive = None
        if checkpoints is not None:
            storage = checkpoints._storage(foreground, seed, stride=options.round_steps)
            archive = Archive(storage, model, seed)
            archive.begin_at(params if mine else {})
        program = Program(model, params, *self._functions(key, blocking), foreground)
        maker = Maker(model, mine, params, key, archive)
        sockets = Sockets(port, model.forms_of, options.step_timeout)
        parts = Host(sockets, program, maker, archive, Executor(), foreground, tracer)
        driver = Driver(client, options, shared, parts)

        async def run() -> Any:
            return program.assemble(await driver.run())

        return run

    def _options(self, model: Model, checkpoints: Checkpoints | None) -> Options:
        step_timeout = duration(self.step_timeout, "step_timeout")
        if self.steps is None and self.on_round is None:
            raise InvalidRequest("with steps=None only view.stop() ends the job; give on_round too")
        return Options(
            None if self.steps is None else whole(self.steps, "steps", 0),
            model.parts,
            min(whole(self.copies, "copies", 1), len(model.parts)),
            whole(self.round_steps, "round_steps", 1),
            None if self.max_staleness is None else whole(self.max_staleness, "max_staleness", 0),
            self.on_round is not None,
            checkpoints._every if checkpoints else None,
            checkpoints._timeout if checkpoints else step_timeout,
            step_timeout,
            max(step_timeout, _LOAD_TIMEOUT),
            whole(self.max_retries, "max_retries", 0),
        )

    def _functions(self, key: jax.Array, blocking: bool) -> tuple[Any, Any]:
        call = call_blocking if blocking else call_async
        step, view = (SyncPsStep, SyncPsView) if blocking else (PsStep, PsView)

        def grad_fn(params: Any, current: Call) -> Awaitable[Any]:
            return call(self.grad_fn, params, step(current, key))

        def on_round(params: Any, current: Call) -> Awaitable[Any]:
            return call(self.on_round, params, view(current))

        return grad_fn, on_round


def _servers(given: Any) -> int:
    text = os.environ.get("COORDSVC_SERVERS", "").strip()
    if text and not text.isdecimal():
        raise InvalidRequest(f"COORDSVC_SERVERS must be a number, not {text!r:.60}")
    servers = whole(int(text or 1) if given is None else given, "servers", 1, _MAX_SERVERS)
    if text and int(text) != servers:
        raise InvalidRequest(
            f"servers is {servers} here, but the launcher was given --servers {text}; leave it out "
            "of train_ps, which then takes the launcher's"
        )
    return servers


def _shared(options: Options) -> dict[str, Any]:
    return {
        "the training method": "train_ps",
        "steps": options.steps,
        "servers": options.servers,
        "copies": options.copies,
        "round_steps": options.round_steps,
        "max_staleness": options.max_staleness,
        "whether there is an on_round": options.has_on_round,
        "checkpoints' every": options.save_every,
    }
