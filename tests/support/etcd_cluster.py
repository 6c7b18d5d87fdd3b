"""A real etcd cluster, with ways to read and damage what a coordinator has stored there."""

import os
import shutil
from base64 import b64decode

import pytest

from benchmarks.etcd import EtcdCluster
from tests.support.harness import eventually


def require_etcd():
    if shutil.which("etcd") is None:
        reason = "etcd is not installed; on Debian: apt-get install etcd-server"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


class Etcd(EtcdCluster):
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
