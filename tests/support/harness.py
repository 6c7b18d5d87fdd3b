"""Real processes and sockets, on loopback."""

import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from coordsvc.admin_client import UnknownJob, ask
from coordsvc_proto.admin import GetJobRequest
from coordsvc_proto.net.address import parse_addresses
from coordsvc_proto.status import JobStatus

ROOT = Path(__file__).parents[2]
PATIENCE = 60
"""Only a hang takes this long. No test passes or fails by being quick."""
NEVER = 3600


def eventually(probe):
    """The first true value that `probe` returns."""
    deadline = time.monotonic() + PATIENCE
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

    def expect(self, pattern):
        def found():
            ended = not any(reader.is_alive() for reader in self._readers)
            match = re.search(pattern, self.out + self.err, re.MULTILINE)
            assert match or not ended, f"it ended without {pattern!r}:\n{self.out}{self.err}"
            return match

        return eventually(found)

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


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


class Proxy:
    """Forwards TCP connections to a coordinator, and cuts them on request."""

    def __init__(self, target):
        self._target = parse_addresses(target)[0]
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.connections = 0
        self._sockets = []
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        sockets, self._sockets = self._sockets, []
        for each in sockets:
            self._shut(each)

    def close(self):
        self._shut(self._listener)
        self.cut()

    def _shut(self, connection):
        with connection, suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                far = socket.create_connection(self._target)
                for each in (near, far):  # Before cut() can close them.
                    each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._sockets += [near, far]
                self.connections += 1
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=self._forward, args=ends, daemon=True).start()

    def _forward(self, source, sink):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)
