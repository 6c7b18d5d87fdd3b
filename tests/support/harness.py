"""Real processes and sockets, on loopback."""

import asyncio
import os
import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from benchmarks.sockets import free_address as free_address
from coordsvc.admin_client import UnknownJob, ask
from coordsvc.chaos.inject import proxy
from coordsvc_proto.admin import GetJobRequest
from coordsvc_proto.net.address import parse_addresses
from coordsvc_proto.status import JobStatus

ROOT = Path(__file__).parents[2]
PATIENCE = 60
"""Only a hang takes this long. No test passes or fails by being quick."""
NEVER = 3600


def eventually(probe, patience=PATIENCE):
    """The first true value that `probe` returns."""
    deadline = time.monotonic() + patience
    while not (value := probe()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value


def process_state(pid):
    """Its state letter from ps: "T" is stopped, "Z" dead but not reaped, and "" gone."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    if Path("/proc/self").exists():
        return ""
    listing = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return listing.stdout.strip()[:1]


def peak_memory(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) << 10


def is_dead(pid):
    return process_state(pid) in ("", "Z", "X")


class Process:
    """Its stdout and stderr are collected, as they come, in `out` and `err`."""

    def __init__(self, arguments, environment):
        pipe = subprocess.PIPE
        self.popen = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            env={**os.environ, "PYTHONUNBUFFERED": "1", **environment},
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            start_new_session=True,
            restore_signals=True,
        )
        self.pid = self.popen.pid
        self.out = self.err = ""
        self._readers = [
            threading.Thread(target=self._collect, args=each, daemon=True)
            for each in ((self.popen.stdout, "out"), (self.popen.stderr, "err"))
        ]
        for reader in self._readers:
            reader.start()

    def expect(self, pattern, patience=PATIENCE):
        def found():
            ended = not any(reader.is_alive() for reader in self._readers)
            match = re.search(pattern, self.out + self.err, re.MULTILINE)
            assert match or not ended, f"it ended without {pattern!r}:\n{self.out}{self.err}"
            return match

        return eventually(found, patience)

    def go_on(self):
        """Lets its next `input()` return."""
        self.popen.stdin.write(b"\n")
        self.popen.stdin.flush()

    def signal(self, number):
        self.popen.send_signal(number)

    def wait(self):
        code = self.popen.wait(PATIENCE * 2)
        for reader in self._readers:
            reader.join(PATIENCE)
        return code

    def succeeds(self):
        assert self.wait() == 0, self.out + self.err
        return self.out

    def reap(self):
        if self.popen.poll() is None:
            os.killpg(self.pid, signal.SIGKILL)
        with suppress(BrokenPipeError):
            self.popen.stdin.close()
        self.wait()
        print(f"--- {self.popen.args[1:4]}\n{self.out[-3000:]}{self.err[-3000:]}")

    def _collect(self, pipe, name):
        with pipe:
            for line in pipe:
                setattr(self, name, getattr(self, name) + line.decode(errors="backslashreplace"))


class Questions:
    """Blocking questions to the coordinator at an address."""

    def __init__(self, address):
        self.address = address

    def status(self, job="job"):
        return status_at(self.address, job)

    def task(self, task_id):
        status = self.status()
        return status and status.tasks.get(task_id)

    def await_task(self, task_id, **fields):
        def matches():
            task = self.task(task_id)
            return task and all(getattr(task, name) == fields[name] for name in fields) and task

        return eventually(matches)

    def variables(self, task_id=0, num_tasks=1):
        return {
            "COORDSVC_ADDRESS": self.address,
            "COORDSVC_JOB": "job",
            "COORDSVC_TASK_ID": str(task_id),
            "COORDSVC_NUM_TASKS": str(num_tasks),
        }


class Coordinator(Questions):
    """For tests of `coordsvc serve` itself, which choose its flags and read its log."""

    def __init__(self, process):
        super().__init__(process.expect(r"listening on (\S+)\n")[1])
        self.process = process


def status_at(address, job):
    try:
        return ask(parse_addresses(address), GetJobRequest(job), JobStatus, PATIENCE)
    except UnknownJob:
        return None


class Proxy(proxy.Proxy):
    """The chaos runs' proxy on a thread of its own, for tests that block."""

    def __init__(self, target, tap=lambda data: None):
        """`tap` is given all that passes, either way."""
        super().__init__()
        self._tap = tap
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.address = str(self._run(self.route_to(parse_addresses(target)[0])))

    def on_data(self, data, held):
        self._tap(data)

    def cut(self):
        """Resets the connections that it has, and accepts new ones."""

        async def reset():
            self.drop_connections()

        self._run(reset())

    def close(self):
        if self._loop.is_closed():
            return
        self._run(self._wind_up())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _wind_up(self):
        super().close()
        while asyncio.all_tasks() != {asyncio.current_task()}:  # Those that accept or dial.
            await asyncio.sleep(0)

    def _run(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()
