"""Network namespaces with no route out. They have no name, and go with their last process."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.harness import Process, eventually

_EXEC = ("-S", "-c", "import os, sys; os.execvp(sys.argv[1], sys.argv[1:])")


class Namespace:
    """It starts with loopback alone. Only those made `beside` each other can be linked."""

    def __init__(self, beside=None):
        if missing := [tool for tool in ("unshare", "nsenter", "ip") if not shutil.which(tool)]:
            pytest.skip(f"network namespaces need {', '.join(missing)}")
        as_user = os.geteuid() != 0
        unshare = ["unshare", "--net"]
        if beside is not None:
            unshare = [*beside._enter, *unshare]
        elif as_user:
            unshare += ["--user", "--map-root-user"]
        pipe = subprocess.PIPE
        self._holder = subprocess.Popen(
            [*unshare, "sh", "-c", "ip link set lo up && echo && read _"],
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            text=True,
        )
        if not self._holder.stdout.readline():
            pytest.skip(f"cannot make a network namespace: {self._holder.communicate()[1].strip()}")
        self.pid = self._holder.pid
        self._enter = ["nsenter", f"--target={self.pid}", "--net"]
        self._enter += ["--user", "--preserve-credentials"] if as_user else []
        self._identity = _identity(self.pid)
        assert self._identity != _identity(os.getpid())
        self._started = []

    def ip(self, words):
        done = subprocess.run([*self._enter, "ip", *words.split()], capture_output=True, text=True)
        if "Unknown device type" in done.stderr or "not supported" in done.stderr:
            pytest.skip(f"this kernel cannot do `ip {words}`: {done.stderr.strip()}")
        assert done.returncode == 0, done.stderr
        return done.stdout

    def python(self, *arguments, **environment):
        command = [*_EXEC, *self._enter, sys.executable, *arguments]
        self._started.append(Process(command, environment))
        return self._started[-1]

    def processes(self):
        """The command line of each process in it, by id."""
        found = {}
        for entry in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if _identity(entry.name) == self._identity and int(entry.name) != self.pid:
                    found[int(entry.name)] = (entry / "cmdline").read_text().replace("\0", " ")
        return found

    def close(self):
        def is_empty():
            for pid in (left := self.processes()):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            return not left

        eventually(is_empty)
        for process in self._started:
            process.reap()
        self._holder.communicate()


def _identity(pid):
    return Path(f"/proc/{pid}/ns/net").readlink()
