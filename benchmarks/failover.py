"""What does each store cost a barrier, and how long do workers wait when the coordinator dies?

Run it from the checkout as `python -m benchmarks.failover`, with etcd on the PATH. Four workers
pass barriers as fast as they can, at the default timeouts. A pause lasts from the fault until the
last of them is passing barriers again. A worker that drops out, or sees another do so, is an error.
"""

import random
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from itertools import pairwise
from pathlib import Path

import coordsvc_client
from benchmarks.arguments import parser_for
from benchmarks.etcd import EtcdCluster
from benchmarks.processes import Child, Processes
from benchmarks.sockets import lasting_address

TASKS = 4
RUNS = 10
BARRIERS = 2000
_A_LINE = 10
_PATIENCE = 120


def worker() -> None:
    with coordsvc_client.connect_sync() as client:
        client.begin_loop()
        while True:
            passed = []
            for _ in range(_A_LINE):
                assert client.barrier("sync").ok
                passed.append(time.monotonic())
            print("passed", *passed)


class Job:
    def __init__(self, processes: Processes, store: str, coordinators: int) -> None:
        self._processes = processes
        self._store = store
        self.addresses = [lasting_address() for _ in range(coordinators)]
        self.leader, *_ = (self.serve(each) for each in self.addresses)
        variables = {
            "COORDSVC_ADDRESS": ",".join(self.addresses),
            "COORDSVC_JOB": "job",
            "COORDSVC_NUM_TASKS": str(TASKS),
        }
        self._workers = [
            processes.python(
                "-m", "benchmarks.failover", "worker", COORDSVC_TASK_ID=str(id_), **variables
            )
            for id_ in range(TASKS)
        ]
        self._times: list[list[float]] = [[] for _ in self._workers]
        self.passes(100)

    def serve(self, address: str) -> Child:
        server = self._processes.serve(store=self._store, listen=address)
        server.await_log("INFO leading|standing by" if len(self.addresses) > 1 else "listening")
        return server

    def passes(self, count: int) -> list[list[float]]:
        """Each worker's times, once all have passed that many more barriers."""
        now = time.monotonic()
        while any(len(times) < count or times[-count] < now for times in self._times):
            for worker, times in zip(self._workers, self._times, strict=True):
                times.extend(map(float, worker.expect("passed").split()))
        return self._times


@contextmanager
def job_on(store: str, etcd: EtcdCluster) -> Iterator[Job]:
    etcd.prepare()
    with tempfile.TemporaryDirectory() as directory, Processes(_PATIENCE) as processes:
        spec = {"memory": "memory", "sqlite": f"sqlite:{directory}/jobs.db", "etcd": etcd.spec}
        yield Job(processes, spec[store], 2 if store == "etcd" else 1)


def pause(store: str, etcd: EtcdCluster, fault: Callable[[Job], object]) -> float:
    with job_on(store, etcd) as job:
        time.sleep(random.random())  # Any point between two renewals of the lease.
        struck = time.monotonic()
        fault(job)
        gaps = [pairwise(times) for times in job.passes(100)]
    ends = [max((b - a, b) for a, b in each if b > struck)[1] for each in gaps]
    return max(ends) - struck


def restart(job: Job) -> None:
    job.leader.signal(signal.SIGKILL)
    job.serve(job.addresses[0])


def main(etcd: EtcdCluster) -> None:
    for store in ("memory", "sqlite", "etcd"):
        with job_on(store, etcd) as job:
            times = job.passes(BARRIERS)[0][-BARRIERS:]
        cuts = statistics.quantiles((b - a for a, b in pairwise(times)), n=100)
        print(
            f"a barrier on {store:<7} median {cuts[49] * 1e3:.1f} ms, p99 {cuts[98] * 1e3:.1f} ms"
        )

    def kill_both(job: Job) -> None:
        etcd.raft_leader().kill()
        job.leader.signal(signal.SIGKILL)

    for store, label, fault in [
        ("sqlite", "SIGKILL, started again at once", restart),
        ("etcd", "SIGTERM to the leader", lambda job: job.leader.signal(signal.SIGTERM)),
        ("etcd", "SIGKILL to the leader", lambda job: job.leader.signal(signal.SIGKILL)),
        ("etcd", "SIGSTOP to the leader", lambda job: job.leader.signal(signal.SIGSTOP)),
        ("etcd", "SIGKILL to etcd's own leader", lambda _: etcd.raft_leader().kill()),
        ("etcd", "SIGKILL to both leaders", kill_both),
    ]:
        pauses = [pause(store, etcd, fault) for _ in range(RUNS)]
        spread = f"{min(pauses):.2f} to {max(pauses):.2f}"
        print(
            f"{store:<7}{label:<31} median {statistics.median(pauses):.2f} s ({spread})", flush=True
        )


if __name__ == "__main__":
    if sys.argv[1:] == ["worker"]:
        worker()
    parser_for("python -m benchmarks.failover", __doc__).parse_args()
    with tempfile.TemporaryDirectory() as scratch, closing(EtcdCluster(Path(scratch))) as cluster:
        main(cluster)
