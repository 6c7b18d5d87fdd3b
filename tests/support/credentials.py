"""A token and certificates for the tests of access control."""

from datetime import UTC, datetime
from types import SimpleNamespace

import trustme

from coordsvc_client import TLS

TOKEN = "s3cret-token-value"
ALONE = {"job": "job", "task_id": 0, "num_tasks": 1}


def issue_certificates(directory):
    """`TLS` values: `good` is for 127.0.0.1 and `named` for another name, and `ca` has no key."""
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


def flags(tls, *, mutual=True):
    return ("--tls-cert", tls.cert, "--tls-key", tls.key, *("--tls-ca", tls.ca) * mutual)
