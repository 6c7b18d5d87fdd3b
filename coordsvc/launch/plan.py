"""What a launcher is to run."""

import os
import secrets
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from coordsvc.launch.gpus import NO_ACCELERATOR, Shares
from coordsvc.launch.jax_environment import jax_environment
from coordsvc_proto.net.address import Address
from coordsvc_proto.net.credentials import NO_CREDENTIALS, Credentials


def fresh_job_name() -> str:
    return f"run-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"


@dataclass(frozen=True)
class Plan:
    command: Sequence[str]
    job: str
    task_ids: Sequence[int]
    num_tasks: int
    min_tasks: int | None = None
    max_tasks: int | None = None
    max_restarts: int | None = None
    """None allows ten in a row."""
    stop_timeout: float = 30.0
    environment: Mapping[str, str] = field(default_factory=dict)
    credentials: Credentials = NO_CREDENTIALS
    jax_address: Address | None = None
    relay: tuple[Address, Credentials] | None = None
    """What the workers are given in place of the coordinator's address and credentials."""
    servers: int | None = None
    """The tasks below it are parameter servers."""
    hang_timeout: float = 300.0
    strict: bool = False
    gpus: Shares = field(default_factory=dict)
    side_by_side: bool = True
    """The workers share this machine, and are not placed by Ray."""
    group_size: int = 1

    @property
    def gpu_users(self) -> list[int]:
        return [each for each in self.task_ids if each >= (self.servers or 0)]

    def worker_environment(
        self, address: str, task_id: int, launch_id: str, inherited: Mapping[str, str] = os.environ
    ) -> dict[str, str]:
        target, credentials = self.relay or (address, self.credentials)
        neighbours = self.task_ids if self.side_by_side and task_id in self.task_ids else [task_id]
        ours = {
            "COORDSVC_ADDRESS": target,
            "COORDSVC_JOB": self.job,
            "COORDSVC_TASK_ID": task_id,
            "COORDSVC_NUM_TASKS": self.num_tasks,
            "COORDSVC_MIN_TASKS": self.min_tasks,
            "COORDSVC_MAX_TASKS": self.max_tasks,
            "COORDSVC_GROUP_SIZE": self.group_size if self.group_size > 1 else None,
            "COORDSVC_LAUNCH_ID": launch_id,
            "COORDSVC_SERVERS": self.servers,
            "COORDSVC_LOCAL_RANK": neighbours.index(task_id),
            "COORDSVC_LOCAL_SIZE": len(neighbours),
        }
        return {
            "PYTHONUNBUFFERED": "1",  # Or a killed worker's last lines would die in its buffer.
            **inherited,
            **credentials.environment,
            **jax_environment(self.jax_address, task_id, self.num_tasks, self.credentials),
            **self.environment,
            **(NO_ACCELERATOR if task_id < (self.servers or 0) else self.gpus.get(task_id, {})),
            **{name: str(value) for name, value in ours.items() if value is not None},
        }
