"""`train` and `train_sync`."""

from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar, get_args

from coordsvc_client import Client, InvalidRequest, SyncClient
from coordsvc_client.jax._arguments import as_json, duration, own_host, whole
from coordsvc_client.jax._arrays.keys import root_key
from coordsvc_client.jax._arrays.snapshot import Snapshot
from coordsvc_client.jax._arrays.spanning import layout_of
from coordsvc_client.jax._checkpoint.saver import Saver
from coordsvc_client.jax._checkpoint.store.group_storage import GroupStorage
from coordsvc_client.jax._checkpoint.store.storage import Storage
from coordsvc_client.jax._checkpoints import Checkpoints, checked_checkpoints
from coordsvc_client.jax._data_parallel.attempt import Attempt
from coordsvc_client.jax._data_parallel.data_plane import DataPlane
from coordsvc_client.jax._data_parallel.driver import StepDriver
from coordsvc_client.jax._data_parallel.groups.driver import GroupDriver
from coordsvc_client.jax._data_parallel.groups.plane import GroupPlane
from coordsvc_client.jax._executor import AsyncExecutor, Executor
from coordsvc_client.jax._group.mates import Mates, check_processes
from coordsvc_client.jax._lockstep.options import Join, OnDivergence, Options
from coordsvc_client.jax._step import Step, SyncStep
from coordsvc_client.jax._user_code import call_async, call_blocking, run_calling_user_code

_State = TypeVar("_State")


async def train(
    client: Client,
    state: _State,
    step_fn: Callable[[_State, Step], Awaitable[_State]],
    steps: int | None,
    *,
    seed: int = 0,
    checkpoints: Checkpoints | None = None,
    start: int = 0,
    step_timeout: float | None = 600,
    first_step_timeout: float | None = 1800,
    max_retries: int = 20,
    data_host: str | None = None,
    verify_every: int | None = 100,
    on_divergence: OnDivergence = "warn",
    config: Any = None,
    join: Join = "blocking",
) -> _State:
    """Runs `state = await step_fn(state, step)` on every member until `steps` steps are committed.

    With `steps=None` only `step.stop()` ends the job.

    `state` is the one from which step `start` runs. It is used only if neither another worker nor
    a checkpoint has a later one, but always gives the structure and the devices. `step_fn` may be
    called again for a step, and may donate the state that it is given only after `step.commit()`.

    A member that keeps the others waiting for `step_timeout` is excluded, or for
    `first_step_timeout` in a step that has a joiner. The job fails when one step has been retried
    `max_retries` times. `data_host` is the address on which other workers reach this one.

    Members compare their states every `verify_every` steps. If they differ, `on_divergence` says
    whether to "warn", to "fail" the job, or to "heal" the minority with a copy. A worker whose
    `config`, any JSON value, differs from the job's is refused.

    With `join="blocking"` the members wait while a joiner copies the state and compiles. With
    "background" they train on, and it catches up by calling `step_fn` with `step.replaying` set.

    In a job with groups, each group is one member, and the state and the sums may hold arrays that
    span it. Call this inside `distributed(client)`.

    Raises `Preempted` once this worker has saved and left, and `JobFinished` if the others have
    finished without it. Cancelling it drops the task out.
    """
    if not isinstance(client, Client):
        raise InvalidRequest("train takes the client of connect; with connect_sync, use train_sync")
    options = _options(
        steps,
        seed,
        checkpoints,
        step_timeout,
        first_step_timeout,
        max_retries,
        verify_every,
        on_divergence,
        config,
        join,
    )
    run = _training(client, state, start, step_fn, options, checkpoints, data_host, blocking=False)
    del state  # The caller may let go of it too, and free its memory.
    final: _State = (await run).tree()
    return final


def train_sync(
    client: SyncClient,
    state: _State,
    step_fn: Callable[[_State, SyncStep], _State],
    steps: int | None,
    *,
    seed: int = 0,
    checkpoints: Checkpoints | None = None,
    start: int = 0,
    step_timeout: float | None = 600,
    first_step_timeout: float | None = 1800,
    max_retries: int = 20,
    data_host: str | None = None,
    verify_every: int | None = 100,
    on_divergence: OnDivergence = "warn",
    config: Any = None,
    join: Join = "blocking",
) -> _State:
    """`train`, blocking: for the client of `connect_sync`, and a plain `step_fn`."""
    if not isinstance(client, SyncClient):
        raise InvalidRequest("train_sync takes the client of connect_sync; with connect, use train")
    options = _options(
        steps,
        seed,
        checkpoints,
        step_timeout,
        first_step_timeout,
        max_retries,
        verify_every,
        on_divergence,
        config,
        join,
    )
    inner = client._inner  # Its coroutines block, as the driver's then do.
    run = _training(inner, state, start, step_fn, options, checkpoints, data_host, blocking=True)
    del state
    final: _State = run_calling_user_code(run).tree()
    return final


def _options(
    steps: int | None,
    seed: int,
    checkpoints: Checkpoints | None,
    step_timeout: float | None,
    first_step_timeout: float | None,
    max_retries: int,
    verify_every: int | None,
    on_divergence: OnDivergence,
    config: Any,
    join: Join,
) -> Options:
    checked_checkpoints(checkpoints)
    if on_divergence not in get_args(OnDivergence):
        raise InvalidRequest(
            f'on_divergence must be "warn", "fail" or "heal", not {on_divergence!r:.60}'
        )
    if join not in get_args(Join):
        raise InvalidRequest(f'join must be "blocking" or "background", not {join!r:.60}')
    step_seconds = duration(step_timeout, "step_timeout")
    return Options(
        None if steps is None else whole(steps, "steps", 0),
        whole(seed, "seed", 0, 2**64 - 1),
        checkpoints._every if checkpoints else None,
        step_seconds,
        max(step_seconds, duration(first_step_timeout, "first_step_timeout")),
        whole(max_retries, "max_retries", 0),
        None if verify_every is None else whole(verify_every, "verify_every", 1),
        on_divergence,
        as_json(config),
        join,
    )


def _training(
    client: Client,
    state: Any,
    start: int,
    step_fn: Callable[[Any, Any], Any],
    options: Options,
    checkpoints: Checkpoints | None,
    data_host: str | None,
    *,
    blocking: bool,
) -> Coroutine[Any, Any, Snapshot]:
    if client.group_rank is None:
        raise InvalidRequest("an observer cannot train; connect with a task id")
    if not callable(step_fn):
        raise InvalidRequest(f"step_fn must be a function of state and step, not {step_fn!r:.60}")
    check_processes(client)
    first, host = Snapshot.first(state, whole(start, "start", 0)), own_host(client, data_host)
    call, step = (call_blocking, SyncStep) if blocking else (call_async, Step)
    key, group_rank = root_key(options.seed), client.group_rank
    executor, background = Executor() if blocking else AsyncExecutor(), options.join == "background"

    def run(state: Any, attempt: Attempt) -> Awaitable[Any]:
        return call(step_fn, state, step(attempt, key, group_rank))

    def saver(kind: Callable[..., Storage]) -> Saver | None:
        if checkpoints is None:
            return None
        storage = checkpoints._storage(executor, options.seed, kind=kind)
        return Saver(client, storage, checkpoints._every, checkpoints._timeout, executor)

    if client.group_size == 1:
        plane = DataPlane(client, host, first, run, executor, background=background)
        return StepDriver(client, options, executor, plane, saver(Storage)).run()
    mates = Mates.current or Mates(client)
    layouts = zip(first.names(), map(layout_of, first.values), strict=True)
    options = replace(options, layouts=dict(layouts))
    plane = GroupPlane(client, host, first, run, executor, mates=mates, background=background)
    joint = saver(partial(GroupStorage, mates=mates))
    driver = GroupDriver(client, options, executor, plane, joint, mates)
    if mates is Mates.current:
        return driver.run()
    return _with_own_mates(driver, mates, mates.meet(host, options.first_step_timeout), executor)


async def _with_own_mates(
    driver: GroupDriver, mates: Mates, meeting: Future[None], executor: Executor
) -> Snapshot:
    """For a program that has started `jax.distributed` by itself."""
    with closing(mates), closing(executor):
        try:
            await executor.wait(meeting)
            meeting.result()
            final = await driver.run()
        except BaseException as error:
            mates.leave(error)
            raise
        mates.leave(None)
    return final
