"""`train_diloco` and `train_diloco_sync`."""

import logging
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any, TypeVar, get_args

from coordsvc_client import Client, InvalidRequest, SyncClient
from coordsvc_client.jax._arguments import as_json, duration, own_host, whole
from coordsvc_client.jax._arrays.keys import root_key
from coordsvc_client.jax._checkpoint.saver import Saver
from coordsvc_client.jax._checkpoints import Checkpoints, checked_checkpoints
from coordsvc_client.jax._diloco.checks import first_own
from coordsvc_client.jax._diloco.driver import WindowDriver
from coordsvc_client.jax._diloco.model import Model
from coordsvc_client.jax._diloco.options import Compress, DilocoOptions, Pace
from coordsvc_client.jax._diloco.plane import WindowPlane
from coordsvc_client.jax._diloco.storage import DilocoStorage
from coordsvc_client.jax._diloco.windows import RunInner
from coordsvc_client.jax._executor import AsyncExecutor, Executor
from coordsvc_client.jax._group.mates import check_processes
from coordsvc_client.jax._inner_step import InnerStep
from coordsvc_client.jax._user_code import call_async, call_blocking, run_calling_user_code

_log = logging.getLogger("coordsvc_client.jax")
_Params = TypeVar("_Params")
_Local = TypeVar("_Local")

_LEAST_TIMEOUT_WITH_A_JOINER = 1800.0
_WINDOWS_BETWEEN_CHECKS = 100


async def train_diloco(
    client: Client,
    params: _Params,
    local_state: _Local,
    inner_fn: Callable[
        [_Params, _Local, InnerStep], tuple[_Params, _Local] | Awaitable[tuple[_Params, _Local]]
    ],
    steps: int,
    *,
    sync_every: int,
    outer_optimizer: Any = None,
    fragments: int = 1,
    delay: int = 0,
    alpha: float = 0.0,
    compress: Compress | None = None,
    pace: Pace = "equal",
    seed: int = 0,
    checkpoints: Checkpoints | None = None,
    step_timeout: float | None = 600,
    max_retries: int = 20,
    data_host: str | None = None,
    config: Any = None,
) -> _Params:
    """Has each member take `steps` steps alone, and average what it has learnt every `sync_every`.

    A step is `params, local_state = inner_fn(params, local_state, step)`, which may be async and
    may donate both. Returns the global parameters, which have the same bits on every member.

    The leaves of `params` are cut into `fragments`, and each window of `sync_every / fragments`
    steps serves the next. `delay` steps before its end, members begin to average how far they have
    moved that fragment. At its end `outer_optimizer` takes the mean as a gradient, and each member
    keeps the share `alpha` of its own values. The optimizer is Optax's, by default
    `sgd(0.7, momentum=0.9, nesterov=True)`.

    `compress` shrinks what is sent. With `pace="adaptive"`, a slow member runs fewer steps, and is
    not waited for. A death costs the others no step, and a joiner copies and compiles while they
    train. The other arguments and the errors are those of `train`.
    """
    if not isinstance(client, Client):
        raise InvalidRequest(
            "train_diloco takes the client of connect; with connect_sync, use train_diloco_sync"
        )
    rule = (sync_every, fragments, delay, alpha, compress, pace)
    options = _options(steps, seed, checkpoints, step_timeout, max_retries, config, *rule)
    program = (inner_fn, outer_optimizer, options, checkpoints, data_host)
    run = _training(client, params, local_state, *program, blocking=False)
    del params, local_state  # The caller may let go of them too, and free their memory.
    final: _Params = await run
    return final


def train_diloco_sync(
    client: SyncClient,
    params: _Params,
    local_state: _Local,
    inner_fn: Callable[[_Params, _Local, InnerStep], tuple[_Params, _Local]],
    steps: int,
    *,
    sync_every: int,
    outer_optimizer: Any = None,
    fragments: int = 1,
    delay: int = 0,
    alpha: float = 0.0,
    compress: Compress | None = None,
    pace: Pace = "equal",
    seed: int = 0,
    checkpoints: Checkpoints | None = None,
    step_timeout: float | None = 600,
    max_retries: int = 20,
    data_host: str | None = None,
    config: Any = None,
) -> _Params:
    """`train_diloco`, blocking: for the client of `connect_sync`, and a plain `inner_fn`."""
    if not isinstance(client, SyncClient):
        raise InvalidRequest(
            "train_diloco_sync takes the client of connect_sync; with connect, use train_diloco"
        )
    rule = (sync_every, fragments, delay, alpha, compress, pace)
    options = _options(steps, seed, checkpoints, step_timeout, max_retries, config, *rule)
    program = (inner_fn, outer_optimizer, options, checkpoints, data_host)
    run = _training(client._inner, params, local_state, *program, blocking=True)
    del params, local_state
    final: _Params = run_calling_user_code(run)
    return final


def _options(
    steps: int,
    seed: int,
    checkpoints: Checkpoints | None,
    step_timeout: float | None,
    max_retries: int,
    config: Any,
    sync_every: int,
    fragments: int,
    delay: int,
    alpha: float,
    compress: Compress | None,
    pace: Pace,
) -> DilocoOptions:
    checked_checkpoints(checkpoints)
    if not isinstance(alpha, Real) or not 0 <= float(alpha) <= 1:
        raise InvalidRequest(f"alpha must be a number from 0 to 1, not {alpha!r:.60}")
    if compress not in (None, *get_args(Compress)):
        raise InvalidRequest(f'compress must be None, "bfloat16" or "int8", not {compress!r:.60}')
    if pace not in get_args(Pace):
        raise InvalidRequest(f'pace must be "equal" or "adaptive", not {pace!r:.60}')
    seconds = duration(step_timeout, "step_timeout")
    options = DilocoOptions(
        steps=whole(steps, "steps", 0),
        seed=whole(seed, "seed", 0, 2**64 - 1),
        save_every=checkpoints._every if checkpoints else None,
        step_timeout=seconds,
        first_step_timeout=max(seconds, _LEAST_TIMEOUT_WITH_A_JOINER),
        max_retries=whole(max_retries, "max_retries", 0),
        verify_every=None,
        on_divergence="warn",
        config=as_json(config),
        join="background",
        sync_every=whole(sync_every, "sync_every", 1),
        fragments=whole(fragments, "fragments", 1),
        delay=whole(delay, "delay", 0),
        alpha=float(alpha),
        compress=compress,
        pace=pace,
    )
    if (rule := options.broken_rule()) is not None:
        raise InvalidRequest(rule)
    if 0 < steps < sync_every:
        _log.warning(
            "steps=%d is below sync_every=%d, so the last fragments come back as they were",
            *(steps, sync_every),
        )
    return replace(options, verify_every=_WINDOWS_BETWEEN_CHECKS * options.stride)


def _training(
    client: Client,
    params: Any,
    local_state: Any,
    inner_fn: Callable[[Any, Any, InnerStep], Any],
    outer_optimizer: Any,
    options: DilocoOptions,
    checkpoints: Checkpoints | None,
    data_host: str | None,
    *,
    blocking: bool,
) -> Coroutine[Any, Any, Any]:
    if (task_id := client.task_id) is None:
        raise InvalidRequest("an observer cannot train; connect with a task id")
    if client.group_size > 1:
        raise InvalidRequest(
            f"a member of train_diloco is one process, and this job has groups of "
            f"{client.group_size}; leave out the group size, or use train"
        )
    if not callable(inner_fn):
        raise InvalidRequest(
            f"inner_fn must be a function of params, local_state and step, not {inner_fn!r:.60}"
        )
    check_processes(client)
    own = first_own(params, local_state)
    model, host = Model(own, outer_optimizer, options), own_host(client, data_host)
    first = model.state_from(own, own)
    options = replace(options, leaves={each.name: str(each) for each in own.leaves()})
    call, key = call_blocking if blocking else call_async, root_key(options.seed)

    def run(
        params: Any, local_state: Any, move: RunInner, members: tuple[int, ...], rehearses: bool
    ) -> Awaitable[Any]:
        step = InnerStep(move, members, task_id, rehearses, key)
        return call(inner_fn, params, local_state, step)

    executor, saver = Executor() if blocking else AsyncExecutor(), None
    if checkpoints is not None:
        kind = partial(DilocoStorage, model=model)
        storage = checkpoints._storage(executor, options.seed, options.stride, kind)
        every, timeout = checkpoints._every, checkpoints._timeout
        saver = Saver(client, storage, every, timeout, executor, options.stride)
    plane = WindowPlane(client, host, model, first, own, run, options, executor)
    return _final_params(WindowDriver(client, options, executor, plane, saver), model)


async def _final_params(driver: WindowDriver, model: Model) -> Any:
    return model.params(await driver.run())
