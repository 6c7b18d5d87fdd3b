"""Makes a launcher's plan from the flags of `run`, the running job and this machine's GPUs."""

import argparse
import logging
from collections.abc import Mapping
from dataclasses import replace

from coordsvc.cli import credentials, options
from coordsvc.launch import Plan, fresh_job_name
from coordsvc.launch.gpus import divide_gpus, share_gpus
from coordsvc.launch.groups import misfit
from coordsvc.launch.joining import Layout, fit_into
from coordsvc.launch.remote_job import RemoteJob
from coordsvc.server import run_event_loop
from coordsvc_proto import checks
from coordsvc_proto.checks import Invalid
from coordsvc_proto.net.address import parse_addresses

_log = logging.getLogger("coordsvc.launcher")


def plan_of(arguments: argparse.Namespace) -> Plan:
    command = options.program(arguments)
    if not command:
        raise Invalid("no program was given; add one, as in: coordsvc run -n 4 -- python train.py")
    job = fresh_job_name() if arguments.job is None else arguments.job.strip()
    checks.name(job, "--job")
    shown = credentials.of_client(arguments)
    sizes = (arguments.num_tasks, arguments.min_tasks, arguments.max_tasks)
    layout = Layout(
        arguments.workers, arguments.first_task, *sizes, arguments.servers, arguments.group_size
    )
    if arguments.jax and (layout.group_size or 1) > 1:
        raise Invalid(
            "--jax makes all the workers one JAX program, and so cannot serve groups; leave it "
            "out, and start JAX with coordsvc_client.jax.distributed"
        )
    checks.count(layout.workers, "the number of tasks", "MAX_TASKS")
    if arguments.address is not None and arguments.job is not None:
        addresses = parse_addresses(arguments.address, "--address")
        layout = run_event_loop(fit_into(RemoteJob(job, addresses, shown), layout))
    elif layout.workers is None:
        raise Invalid("give -n, the number of workers, or a running job's --address and --job")
    task_ids = layout.task_ids
    num_tasks = layout.num_tasks or len(task_ids)
    whole = {"--num-tasks" if layout.num_tasks else "-n": num_tasks}
    limits = {"--min-tasks": layout.min_tasks, "--max-tasks": layout.max_tasks}
    if layout.first_task is not None and not layout.num_tasks:
        whole = {"without --num-tasks, the job's size": num_tasks}
    check_groups(layout.group_size or 1, layout.servers, whole | limits)
    _check_sizes(layout, num_tasks)
    if arguments.job is None and (task_ids[0] or task_ids[-1] < num_tasks - 1):
        raise Invalid("this is only a part of a job; give every launcher the same --job")
    plan = Plan(
        command,
        job,
        task_ids,
        num_tasks,
        layout.min_tasks,
        layout.max_tasks,
        arguments.max_restarts,
        arguments.stop_timeout,
        credentials=shown,
        servers=layout.servers,
        hang_timeout=arguments.hang_timeout,
        strict=arguments.strict,
        side_by_side=arguments.ray is None,
        group_size=layout.group_size or 1,
    )
    return _with_gpus(plan, arguments) if plan.side_by_side else plan


def _with_gpus(plan: Plan, arguments: argparse.Namespace) -> Plan:
    if arguments.gpus_per_worker is not None:
        return replace(plan, gpus=divide_gpus(plan.gpu_users, arguments.gpus_per_worker))
    # Under --jax, jax.distributed gives each process the GPU of its rank.
    if gpus := {} if arguments.jax else share_gpus(plan.gpu_users):
        _log.warning(
            "the workers all see the same GPUs, so they will not preallocate their memory; "
            "give --gpus-per-worker to divide them"
        )
    return replace(plan, gpus=gpus)


def check_groups(group_size: int, servers: int | None, sizes: Mapping[str, int | None]) -> None:
    """`sizes` are by their flags."""
    if group_size > 1 and servers:
        raise Invalid(
            f"--servers is for train_ps, which cannot run in groups of {group_size}; leave out "
            "--servers, or run a job without --group-size"
        )
    if problem := misfit(sizes, "--group-size", group_size):
        raise Invalid(problem)


def _check_sizes(layout: Layout, num_tasks: int) -> None:
    max_tasks = layout.max_tasks or num_tasks
    checks.count(max_tasks, "the number of tasks", "MAX_TASKS")
    size = f"the job's size ({'--num-tasks' if layout.num_tasks else '-n'} {num_tasks})"
    if max_tasks < num_tasks:
        raise Invalid(f"--max-tasks {max_tasks} is less than {size}; give {num_tasks} or more")
    if (min_tasks := layout.min_tasks or 1) > num_tasks:
        raise Invalid(f"--min-tasks {min_tasks} is more than {size}; give {num_tasks} or less")
    if (servers := layout.servers or 0) >= max_tasks:
        raise Invalid(f"--servers {servers} leaves no worker in {size}; start more tasks")
    if (last := layout.task_ids[-1]) >= max_tasks:
        remedy = (
            "use lower ids, or start the job with a larger --max-tasks"
            if layout.max_tasks
            else "give the job's --num-tasks and --max-tasks"
        )
        raise Invalid(
            f"the last task id here would be {last}, but the job's ids end at "
            f"{max_tasks - 1}; {remedy}"
        )
