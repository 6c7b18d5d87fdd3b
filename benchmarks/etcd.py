"""A real etcd cluster on loopback. It is inspected through its JSON gateway, not with our code."""

import json
import os
import signal
import subprocess
import time
from base64 import b64encode
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import partial
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any

from benchmarks.processes import require
from benchmarks.sockets import lasting_address

_PATIENCE = 60


class Member:
    def __init__(self, directory: Path, name: str) -> None:
        self.name = name
        self.address, self.peer_url = lasting_address(), f"http://{lasting_address()}"
        self.process: Any = None
        self._directory = directory

    @property
    def alive(self) -> bool:
        return self.process is not None and self.process.poll() is None

    def start(self, members: Sequence["Member"], flags: Sequence[str]) -> None:
        settings = {
            "name": self.name,
            "data-dir": self._directory / self.name,
            "listen-client-urls": f"http://{self.address}",
            "advertise-client-urls": f"http://{self.address}",
            "listen-peer-urls": self.peer_url,
            "initial-advertise-peer-urls": self.peer_url,
            "initial-cluster": ",".join(f"{each.name}={each.peer_url}" for each in members),
        }
        with (self._directory / f"{self.name}.log").open("a") as log:
            self.process = subprocess.Popen(
                ["etcd", *(f"--{name}={value}" for name, value in settings.items()), *flags],
                # Before 3.5, etcd starts on ARM only when told to.
                env={"PATH": os.environ["PATH"], "ETCD_UNSUPPORTED_ARCH": "arm64"},
                stdout=log,
                stderr=log,
            )

    def kill(self) -> None:
        self.process.kill()
        assert self.process.wait() == -signal.SIGKILL

    def call(self, method: str, **request: object) -> Any:
        """None if it fails."""
        encoded = {
            name: b64encode(value).decode() if isinstance(value, bytes) else value
            for name, value in request.items()
        }
        with (
            suppress(OSError, HTTPException),
            closing(HTTPConnection(self.address, timeout=5)) as http,
        ):
            http.request("POST", f"/v3/{method}", json.dumps(encoded))
            if (response := http.getresponse()).status == 200:
                return json.load(response)
        return None


class EtcdCluster:
    def __init__(self, directory: Path, size: int = 3, flags: Sequence[str] = ()) -> None:
        self.members = [Member(directory, f"member{number}") for number in range(size)]
        self._flags = flags
        self._uses = 0

    def prepare(self) -> None:
        self._uses += 1
        self.prefix = b"/test/%d/" % self._uses
        self.revive()

    @property
    def spec(self) -> str:
        return self.spec_for(self.members)

    def spec_for(self, members: Sequence[Member]) -> str:
        return f"etcd://{','.join(each.address for each in members)}{self.prefix.decode()}"

    def revive(self) -> None:
        for member in self.members:
            if member.alive:
                member.process.send_signal(signal.SIGCONT)
            else:
                member.start(self.members, self._flags)
        for member in self.members:
            _await(partial(member.call, "kv/range", key=b"any"), "quorum")

    def raft_leader(self) -> Member:
        def leads(member: Member) -> object:
            status = member.call("maintenance/status")
            return status and status.get("leader") == status["header"]["member_id"]

        leader: Member = _await(lambda: next(filter(leads, self.members), None), "leader")
        return leader

    def close(self) -> None:
        for member in self.members:
            if member.alive:
                member.kill()


def _await(probe: Callable[[], Any], what: str) -> Any:
    deadline = time.monotonic() + _PATIENCE
    while not (value := probe()):
        require(time.monotonic() < deadline, f"etcd has no {what} after {_PATIENCE} s")
        time.sleep(0.01)
    return value
