"""A real etcd cluster on loopback. It is inspected through its JSON gateway, not with our code."""

import json
import os
import shutil
import signal
import subprocess
from base64 import b64decode, b64encode
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException

import pytest

from tests.integration.stores.team import lasting_address
from tests.support.harness import eventually


def require_etcd():
    if shutil.which("etcd") is None:
        reason = "etcd is not installed; on Debian: apt-get install etcd-server"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


class Member:
    def __init__(self, directory, name):
        self.name = name
        self.address, self.peer_url = lasting_address(), f"http://{lasting_address()}"
        self.process = None
        self._directory = directory

    @property
    def alive(self):
        return self.process is not None and self.process.poll() is None

    def start(self, members, flags):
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

    def kill(self):
        self.process.kill()
        assert self.process.wait() == -signal.SIGKILL

    def call(self, method, **request):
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


class Etcd:
    def __init__(self, directory, size=3, flags=()):
        self.members = [Member(directory, f"member{number}") for number in range(size)]
        self._flags = flags
        self._uses = 0

    def prepare(self):
        self._uses += 1
        self.prefix = b"/test/%d/" % self._uses
        self.revive()

    @property
    def spec(self):
        return self.spec_for(self.members)

    def spec_for(self, members):
        return f"etcd://{','.join(each.address for each in members)}{self.prefix.decode()}"

    def revive(self):
        for member in self.members:
            if member.alive:
                member.process.send_signal(signal.SIGCONT)
            else:
                member.start(self.members, self._flags)
        for member in self.members:
            eventually(lambda member=member: member.call("kv/range", key=b"any"))

    def raft_leader(self):
        def leads(member):
            status = member.call("maintenance/status")
            return status and status.get("leader") == status["header"]["member_id"]

        return eventually(lambda: next(filter(leads, self.members), None))

    def call(self, method, **request):
        return eventually(lambda: self.members[0].call(method, **request))

    def contents(self):
        """Under the prefix, and without it."""
        found = self.call("kv/range", key=self.prefix, range_end=self.prefix[:-1] + b"0")
        return {
            b64decode(each["key"]).removeprefix(self.prefix): b64decode(each.get("value", ""))
            for each in found.get("kvs", [])
        }

    def put(self, key, value):
        self.call("kv/put", key=self.prefix + key, value=value)

    def delete(self, key):
        self.call("kv/deleterange", key=self.prefix + key)

    def close(self):
        for member in self.members:
            if member.alive:
                member.kill()
