"""Finds a worker's job, task id and size: arguments first, then COORDSVC_*, then a scheduler."""

from collections.abc import Callable

from coordsvc_proto.checks import Invalid
from coordsvc_proto.net.environment import Environment
from coordsvc_proto.value import value


@value
class _Scheduler:
    name: str
    rank: str
    size: str | None
    job: Callable[[Environment], str | None]
    job_source: str
    starter: str = ""
    """The command that sets `rank`."""
    job_variable: str | None = None
    """May be set where `rank` is not, as in the shell of an allocation."""


def _torchrun_job(environment: Environment) -> str | None:
    run_id = environment.text("TORCHELASTIC_RUN_ID")
    return None if run_id == "none" else run_id  # What torchrun sets when given no --rdzv-id.


def _open_mpi_job(environment: Environment) -> str | None:
    job = environment.text("PMIX_NAMESPACE") or environment.text("OMPI_MCA_ess_base_jobid")
    return job and f"mpi-{job}"


def _slurm_job(environment: Environment) -> str | None:
    job, step = environment.text("SLURM_JOB_ID"), environment.text("SLURM_STEP_ID")
    if job is None:
        return None
    # Two sruns of one allocation are two runs, and so are a job and its requeued self.
    requeues = environment.text("SLURM_RESTART_COUNT")
    return f"slurm-{job}" + (f".{step}" if step else "") + (f"-r{requeues}" if requeues else "")


def _kubernetes_job(environment: Environment) -> str | None:
    # An indexed Job gives each pod the host name JOB-INDEX.
    name, _, index = (environment.text("HOSTNAME") or "").rpartition("-")
    return name if name and index == environment.text("JOB_COMPLETION_INDEX") else None


# Innermost launcher first: torchrun and mpirun are often started by Slurm or Kubernetes.
_SCHEDULERS = (
    _Scheduler(
        "torchrun",
        "RANK",
        "WORLD_SIZE",
        _torchrun_job,
        "TORCHELASTIC_RUN_ID (--rdzv-id)",
        "torchrun",
        "TORCHELASTIC_RUN_ID",
    ),
    _Scheduler(
        "Open MPI",
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        _open_mpi_job,
        "PMIX_NAMESPACE",
        "mpirun",
    ),
    _Scheduler(
        "Slurm", "SLURM_PROCID", "SLURM_NTASKS", _slurm_job, "SLURM_JOB_ID", "srun", "SLURM_JOB_ID"
    ),
    _Scheduler("Kubernetes", "JOB_COMPLETION_INDEX", None, _kubernetes_job, "HOSTNAME (JOB-INDEX)"),
)


def _missing_rank(environment: Environment) -> str:
    """Names the rank of a scheduler that has set only its other variables."""
    for each in _SCHEDULERS:
        for found in (each.size, each.job_variable):
            if found and environment.text(found):
                return (
                    f", or start it with {each.starter}, which sets {each.rank} to go with {found}"
                )
    return ""


@value
class Identity:
    job: str | None = None
    task_id: int | None = None
    num_tasks: int | None = None
    min_tasks: int | None = None
    max_tasks: int | None = None
    group_size: int | None = None


def identify(given: Identity, environment: Environment, *, observer: bool) -> Identity:
    """Fills in what `given` lacks. The result has a job and, unless an observer's, a task id."""

    def number(value: int | None, variable: str | None) -> int | None:
        return environment.integer(variable) if value is None else value

    active = [each for each in _SCHEDULERS if environment.text(each.rank) is not None]
    job = environment.text("COORDSVC_JOB") if given.job is None else given.job
    if job is None:
        job = next(filter(None, (each.job(environment) for each in active)), None)
    missing = []
    if job is None:
        found = f", or {active[0].job_source}" if active else ""
        missing.append(f"the job's name (pass job, or set COORDSVC_JOB{found})")
    if observer:
        if given.task_id is not None:
            raise Invalid("an observer has no task id; leave out task_id or observer")
        identity = Identity(job)
    else:
        task_id = number(given.task_id, "COORDSVC_TASK_ID")
        num_tasks = number(given.num_tasks, "COORDSVC_NUM_TASKS")
        # Both come from the innermost scheduler: one further out counts other processes.
        if task_id is None and active:
            scheduler = active[0]
            task_id = environment.integer(scheduler.rank)
            num_tasks = number(num_tasks, scheduler.size)
            if num_tasks is None:
                also = f", or {scheduler.size}" if scheduler.size else ""
                missing.append(
                    f"the job's size, to go with {scheduler.name}'s {scheduler.rank} "
                    f"(pass num_tasks, or set COORDSVC_NUM_TASKS{also})"
                )
        elif task_id is None:
            also = _missing_rank(environment)
            missing.append(f"the task id (pass task_id, or set COORDSVC_TASK_ID{also})")
        elif active:
            num_tasks = number(num_tasks, active[0].size)
        min_tasks = number(given.min_tasks, "COORDSVC_MIN_TASKS")
        max_tasks = number(given.max_tasks, "COORDSVC_MAX_TASKS")
        group_size = number(given.group_size, "COORDSVC_GROUP_SIZE")
        identity = Identity(job, task_id, num_tasks, min_tasks, max_tasks, group_size)
    if missing:
        raise Invalid(f"cannot connect without {' and '.join(missing)}. coordsvc run sets them all")
    return identity
