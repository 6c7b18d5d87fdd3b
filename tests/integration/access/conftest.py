from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
import trustme

from coordsvc_client import TLS
from tests.integration.processes.conftest import cli, python, same_start_in_any_order, script, serve

__all__ = ["cli", "python", "same_start_in_any_order", "script", "serve"]

TOKEN = "s3cret-token-value"
ALONE = {"job": "job", "task_id": 0, "num_tasks": 1}


@pytest.fixture(scope="session")
def pki(tmp_path_factory):
    """`TLS` values: `good` is for 127.0.0.1 and `named` for another name, and `ca` has no key."""
    directory = tmp_path_factory.mktemp("pki")
    ours, theirs = trustme.CA(), trustme.CA()
    ours.cert_pem.write_to_path(ca := str(directory / "ca.pem"))
    theirs.cert_pem.write_to_path(other_ca := str(directory / "other-ca.pem"))

    def issue(label, authority, name="127.0.0.1", **dates):
        issued = authority.issue_cert(name, **dates)
        issued.cert_chain_pems[0].write_to_path(cert := str(directory / f"{label}.pem"))
        issued.private_key_pem.write_to_path(key := str(directory / f"{label}.key"))
        return TLS(ca, cert, key)

    return SimpleNamespace(
        ca=TLS(ca),
        other_ca=TLS(other_ca),
        good=issue("good", ours),
        named=issue("named", ours, "head.example"),
        foreign=issue("foreign", theirs),
        expired=issue("expired", ours, not_after=datetime(2001, 1, 1, tzinfo=UTC)),
    )


@pytest.fixture
def token_file(tmp_path):
    (path := tmp_path / "token").write_text(TOKEN + "\n")
    return path


def flags(tls, *, mutual=True):
    return ("--tls-cert", tls.cert, "--tls-key", tls.key, *("--tls-ca", tls.ca) * mutual)
