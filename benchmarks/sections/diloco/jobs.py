"""Starts each kind of job on a slow link, with a host for each member and one for the server."""

import json
import secrets
import signal
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.processes import Child, Processes
from benchmarks.programs.diloco.plan import MEMBERS, PORT, Plan
from benchmarks.slow_link import DEVICE, Network, address_of
from benchmarks.steps import LOG, Begun, read_log

HOSTS = MEMBERS + 1
LAST = MEMBERS - 1
"""The member that is slowed, or killed."""

_SERVER = f"{address_of(MEMBERS)}:{PORT}"
_PROGRAMS = "benchmarks.programs"
_PATIENCE = 180


class Job:
    def __init__(self, network: Network, directory: Path, plan: Plan) -> None:
        self.network, self.plan = network, plan
        self.members: list[Child] = []
        self._directory = directory
        self._arguments = (directory, json.dumps(plan))
        self._start_member: Callable[[int], Child]

    def start_probes(self) -> list[Child]:
        probe = ("-m", f"{_PROGRAMS}.diloco.probe")
        probes = [self.network.python(host, *probe, host, HOSTS) for host in range(HOSTS)]
        _release(probes)
        return probes

    def start_ours(self, method: str = "train_diloco") -> None:
        token = secrets.token_hex(16)
        serve = ("-m", "coordsvc", "serve", "--listen", _SERVER, "--store", "memory")
        self.network.python(MEMBERS, *serve, COORDSVC_TOKEN=token).address()
        self._start_member = lambda task: self.network.python(
            *(task, "-m", f"{_PROGRAMS}.diloco.trainer", *self._arguments, method),
            COORDSVC_ADDRESS=_SERVER,
            COORDSVC_TOKEN=token,
            COORDSVC_JOB="job",
            COORDSVC_NUM_TASKS=str(MEMBERS),
            COORDSVC_TASK_ID=str(task),
            COORDSVC_DATA_HOST=address_of(task),
        )
        self.members = [self._start_member(task) for task in range(MEMBERS)]

    def start_torchft(self) -> None:
        serve = ("-m", f"{_PROGRAMS}.peer", "lighthouse", "serve_at")
        self.network.python(MEMBERS, *serve, json.dumps([_SERVER, MEMBERS - 1])).address()
        self._start_member = lambda task: self.network.python(
            *(task, "-m", f"{_PROGRAMS}.diloco.torchft_trainer", *self._arguments, _SERVER, task),
            GLOO_SOCKET_IFNAME=DEVICE,
            OMP_NUM_THREADS="1",  # More would spin on the cores that the members share.
        )
        self.members = [self._start_member(task) for task in range(MEMBERS)]
        _release(self.members)

    def restart_last(self) -> int:
        """Kills it, and gives the process id of its successor."""
        self.members[LAST].signal(signal.SIGKILL)
        self.members[LAST].popen.wait()
        self.members[LAST] = successor = self._start_member(LAST)
        successor.tell("")  # torchft's trainer waits for this.
        return successor.pid

    def wait_for(self, condition: Callable[[Begun], bool]) -> Begun:
        """The first such step."""
        while not (found := next(filter(condition, self.log()), None)):
            self.network.processes.sleep(0.1)
        return found

    def reach(self, step: int) -> list[Begun]:
        """The log, once every member has begun that step or a later one."""
        while len({x.task for x in self.log() if x.step >= step}) < MEMBERS:
            self.network.processes.sleep(0.2)
        return self.log()

    def log(self) -> list[Begun]:
        return read_log(self._directory)


@contextmanager
def new_job(plan: Plan, extra_patience: float = 0) -> Iterator[Job]:
    with tempfile.TemporaryDirectory() as name, Processes(_PATIENCE + extra_patience) as processes:
        Path(name, LOG).touch()
        yield Job(Network(processes, HOSTS), Path(name), plan)


def _release(children: list[Child]) -> None:
    """Once all are ready."""
    for each in children:
        each.expect("ready")
    for each in children:
        each.tell("")
