"""Two coordinators with a token and mutual TLS, on an etcd that wants certificates too."""

import signal
import subprocess

import pytest

from benchmarks.sockets import lasting_address
from coordsvc_client import connect_sync
from tests.integration.stores.team import Service
from tests.support.credentials import ALONE, TOKEN, flags
from tests.support.etcd_cluster import require_etcd
from tests.support.harness import NEVER, eventually


@pytest.fixture(scope="module")
def store(pki, tmp_path_factory):
    require_etcd()
    address, peer = lasting_address(), f"http://{lasting_address()}"
    settings = {
        "data-dir": tmp_path_factory.mktemp("etcd") / "data",
        "listen-client-urls": f"https://{address}",
        "advertise-client-urls": f"https://{address}",
        "listen-peer-urls": peer,
        "initial-advertise-peer-urls": peer,
        "initial-cluster": f"default={peer}",
        "cert-file": pki.good.cert,
        "key-file": pki.good.key,
        "trusted-ca-file": pki.good.ca,
        "client-cert-auth": "true",
    }
    command = ["etcd", *(f"--{name}={value}" for name, value in settings.items())]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as etcd:
        yield f"etcd://{address}/secure"
        etcd.kill()


def etcd_flags(tls):
    files = {"--etcd-ca": tls.ca, "--etcd-cert": tls.cert, "--etcd-key": tls.key}
    return [word for flag, path in files.items() if path for word in (flag, path)]


def test_a_frozen_leader_is_replaced_with_every_link_encrypted(cli, store, pki, token_file):
    access = (*flags(pki.good), *etcd_flags(pki.good), "--token-file", token_file)
    (first := Service(cli, store, access)).process.expect("INFO leading")
    (second := Service(cli, store, access)).process.expect("standing by")
    both = f"{second.address},{first.address}"
    with connect_sync(both, **ALONE, token=TOKEN, tls=pki.good, connect_timeout=NEVER) as client:
        client.begin_loop()
        first.process.signal(signal.SIGSTOP)
        assert client.barrier("after the failover").members == (0,)
    eventually(lambda: "INFO leading" in second.process.err)


def test_a_wrong_certificate_ends_the_coordinator_with_the_reason(cli, store, pki):
    cases = {
        "speaks TLS": [],
        "does not trust": etcd_flags(pki.other_ca),
        "refused this client's TLS certificate": etcd_flags(pki.foreign),
    }
    runs = {
        said: cli("serve", "--listen=127.0.0.1:0", "--store", store, *more)
        for said, more in cases.items()
    }
    for said, run in runs.items():
        assert run.wait() == 1
        assert said in run.err
        assert "check --etcd-ca" in run.err
