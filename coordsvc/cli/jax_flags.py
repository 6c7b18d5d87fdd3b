"""The flags of `serve` and `run` for programs that use `jax.distributed`."""

import argparse
from dataclasses import replace

from coordsvc.cli import options
from coordsvc.launch import Plan
from coordsvc.launch.process import describe_exit
from coordsvc.server.xla import JaxSettings
from coordsvc.text import flag
from coordsvc_proto import checks
from coordsvc_proto.checks import Invalid
from coordsvc_proto.net.address import parse_address

_TITLE = "programs that use jax.distributed"
_PORT = 8481


def add_to_serve(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(_TITLE)
    add, positive = group.add_argument, options.whole_number(1)
    add("--jax-listen", metavar="ADDRESS", help="serve JAX's own protocol there, as the job 'jax'")
    add("--jax-processes", type=positive, metavar="N", help="that program's num_processes")
    _add_shared(group)


def add_to_run(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(_TITLE)
    group.add_argument("--jax", action="store_true", help="stand in for JAX's own service")
    _add_shared(group)


def of_serve(arguments: argparse.Namespace) -> JaxSettings | None:
    if arguments.jax_listen is None:
        _refuse_without("--jax-listen", arguments)
        return None
    if arguments.jax_processes is None:
        raise Invalid("JAX does not say how many processes it has; give --jax-processes")
    checks.count(arguments.jax_processes, "--jax-processes", "MAX_TASKS")
    return _settings(arguments, arguments.jax_listen, arguments.jax_processes)


def of_run(arguments: argparse.Namespace, plan: Plan) -> JaxSettings | None:
    if not arguments.jax:
        _refuse_without("--jax", arguments)
        return None
    if arguments.address is not None:
        raise Invalid(
            "--jax starts its own coordinator; leave out --address, or use coordsvc serve "
            "--jax-listen and set JAX_COORDINATOR_ADDRESS in the workers"
        )
    if any(plan.task_ids != range(size) for size in (plan.num_tasks, plan.max_tasks) if size):
        raise Invalid(
            "with --jax, the job is exactly the -n workers here; "
            "leave out --first-task, --num-tasks and --max-tasks"
        )
    settings = _settings(arguments, "127.0.0.1:0", plan.num_tasks)
    return replace(settings, job=plan.job, min_tasks=plan.min_tasks, clean_exit=describe_exit(0))


def _add_shared(group: "argparse._ActionsContainer") -> None:
    group.add_argument(
        "--jax-begin-barrier",
        metavar="NAME",
        help=f"where restarted processes rejoin (default: {JaxSettings.begin_barrier})",
    )
    group.add_argument(
        "--jax-unrecoverable",
        action="store_true",
        default=None,
        help="one process's death ends them all, as is JAX's default",
    )


def _settings(arguments: argparse.Namespace, listen: str, processes: int) -> JaxSettings:
    address = parse_address(listen, "--jax-listen", any_port=True, default_port=_PORT)
    name = arguments.jax_begin_barrier
    name = JaxSettings.begin_barrier if name is None else name
    checks.name(name, "--jax-begin-barrier")
    return JaxSettings(address, processes, name, bool(arguments.jax_unrecoverable))


def _refuse_without(needed: str, arguments: argparse.Namespace) -> None:
    for name in ("jax_processes", "jax_begin_barrier", "jax_unrecoverable"):
        if getattr(arguments, name, None) is not None:
            raise Invalid(f"{flag(name)} has no effect without {needed}; give both, or neither")
