"""Coordinators that can be killed and started again, and workers that must not notice."""

import json
import signal
from pathlib import Path

from benchmarks.sockets import lasting_address
from tests.support.harness import NEVER, eventually, status_at

WORKER = Path(__file__).with_name("worker.py")
TASKS = 3


class Service:
    def __init__(self, cli, store, flags):
        self.address = lasting_address()
        # No test may pass or fail by being quick. Flags that a test gives come later, and win.
        patient = ("--recovery-grace", NEVER, "--reconnect-grace", NEVER)
        arguments = ("serve", "--listen", self.address, "--store", store, *patient, *flags)
        self._start = lambda: cli(*arguments)
        self.start()

    def start(self):
        self.process = self._start()
        self.process.expect("listening on")

    def kill(self):
        self.process.signal(signal.SIGKILL)
        assert self.process.wait() == -signal.SIGKILL

    def stop(self):
        self.process.signal(signal.SIGTERM)
        self.process.succeeds()

    def restart(self):
        self.kill()
        self.start()

    def status(self, job="job"):
        return status_at(self.address, job)


class Team:
    def __init__(self, python, services):
        variables = {
            "COORDSVC_ADDRESS": ",".join(each.address for each in services),
            "COORDSVC_JOB": "job",
            "COORDSVC_NUM_TASKS": str(TASKS),
        }
        self.workers = [
            python(WORKER, COORDSVC_TASK_ID=str(task_id), **variables) for task_id in range(TASKS)
        ]
        self.advances()

    @property
    def rounds(self):
        for worker in self.workers:
            assert worker.popen.poll() is None, worker.err
        return max(worker.out.count("\n") for worker in self.workers)

    def advances(self, rounds=5):
        target = self.rounds + rounds
        eventually(lambda: self.rounds >= target)

    def finishes_undisturbed(self):
        """Nobody dropped out, all saw the same releases, and every call took effect once."""
        self.workers[0].go_on()
        logs = [list(map(json.loads, each.succeeds().splitlines())) for each in self.workers]
        everyone = list(range(TASKS))
        for step, entries in enumerate(zip(*logs, strict=True)):
            seen, counts = zip(*entries, strict=True)
            assert all(each == seen[0] for each in seen)
            assert (seen[0]["round"], seen[0]["members"]) == ([step + 1, step], [everyone] * 3)
            assert sorted(counts) == [step * TASKS + 1 + each for each in everyone]
