"""Starts each kind of job on a slow link, with a host for each member and one for the server."""

import json
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.processes import Child, Processes
from benchmarks.programs.diloco.plan import MEMBERS, PORT
from benchmarks.slow_link import DEVICE, Network, address_of
from benchmarks.steps import LOG, Begun, read_log

HOSTS = MEMBERS + 1
SLOWNESS = 3
LAST = MEMBERS - 1
"""The member that is slowed, or killed."""

_SERVER = f"{address_of(MEMBERS)}:{PORT}"
_PROGRAMS = "benchmarks.programs"


class Job:
    def __init__(self, network: Network, directory: Path) -> None:
        self.network, self._directory = network, directory
        self._token = secrets.token_hex(16)

    def start_ours(self, options: dict[str, str] | None, slowness: int = 1) -> list[Child]:
        serve = ("-m", "coordsvc", "serve", "--listen", _SERVER, "--store", "memory")
        self.network.python(MEMBERS, *serve, COORDSVC_TOKEN=self._token).address()
        return [self.start_member(x, options, slowness if x == LAST else 1) for x in range(MEMBERS)]

    def start_member(self, task: int, options: dict[str, str] | None, slowness: int = 1) -> Child:
        return self.network.python(
            task,
            *("-m", f"{_PROGRAMS}.diloco.trainer", self._directory, slowness, json.dumps(options)),
            COORDSVC_ADDRESS=_SERVER,
            COORDSVC_TOKEN=self._token,
            COORDSVC_JOB="job",
            COORDSVC_NUM_TASKS=str(MEMBERS),
            COORDSVC_TASK_ID=str(task),
            COORDSVC_DATA_HOST=address_of(task),
        )

    def start_torchft(self) -> None:
        serve = ("-m", f"{_PROGRAMS}.peer", "lighthouse", "serve_at")
        self.network.python(MEMBERS, *serve, json.dumps([_SERVER, MEMBERS])).address()
        trainer = ("-m", f"{_PROGRAMS}.diloco.torchft_trainer", self._directory, _SERVER)
        for task in range(MEMBERS):
            # More threads would spin on the cores that the members share.
            self.network.python(
                task, *trainer, task, GLOO_SOCKET_IFNAME=DEVICE, OMP_NUM_THREADS="1"
            )

    def reach(self, step: int) -> list[Begun]:
        """The log, once every member has begun that step or a later one."""
        while len({x.task for x in self.log() if x.step >= step}) < MEMBERS:
            self.network.processes.sleep(0.1)
        return self.log()

    def log(self) -> list[Begun]:
        return read_log(self._directory)


@contextmanager
def new_job(patience: float = 180) -> Iterator[Job]:
    with tempfile.TemporaryDirectory() as name, Processes(patience) as processes:
        Path(name, LOG).touch()
        yield Job(Network(processes, HOSTS), Path(name))
