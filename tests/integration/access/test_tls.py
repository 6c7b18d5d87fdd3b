import socketserver
import ssl
import sys
import threading
from contextlib import closing, suppress
from dataclasses import replace
from datetime import UTC, datetime
from http.client import HTTPSConnection
from types import SimpleNamespace

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from coordsvc_client import (
    TLS,
    AccessDenied,
    CoordinatorUnavailable,
    InvalidRequest,
    connect,
    connect_sync,
)
from tests.integration.stores.team import Service
from tests.support.credentials import ALONE, flags
from tests.support.harness import NEVER, PATIENCE, free_address


def denial(coordinator, tls):
    with pytest.raises(AccessDenied) as denied:
        connect_sync(coordinator.address, **ALONE, tls=tls, connect_timeout=NEVER).__enter__()
    return str(denied.value)


def assert_admitted(coordinator, tls):
    with connect_sync(coordinator.address, job="job", observer=True, tls=tls) as client:
        assert client.encrypted
        assert client.kv.increment("visits")


def test_the_client_checks_the_coordinator(serve, pki):
    coordinator = serve(*flags(pki.good, mutual=False))
    assert "does not trust" in denial(coordinator, pki.other_ca)
    assert "speaks TLS" in denial(coordinator, None)
    assert_admitted(coordinator, pki.ca)
    assert "does not trust" in denial(serve(*flags(pki.expired, mutual=False)), pki.ca)
    assert "does not speak TLS" in denial(serve(), pki.ca)


def test_the_name_must_match_or_be_given(serve, pki):
    coordinator = serve(*flags(pki.named, mutual=False))
    assert "for another name" in denial(coordinator, pki.ca)
    assert_admitted(coordinator, replace(pki.ca, server_name="head.example"))


def test_a_name_is_sent_without_its_port(serve, pki):
    """Or the coordinator's gRPC would log an error at each connection."""
    coordinator = serve(*flags(pki.named, mutual=False))
    assert_admitted(coordinator, replace(pki.ca, server_name="head.example"))
    coordinator.process.reap()
    assert "No match found" not in coordinator.process.err


def test_mutual_tls_on_both_ports_and_the_command_line(serve, pki, cli):
    coordinator = serve(*flags(pki.good), "--http-listen", "127.0.0.1:0")

    def get_page(tls):
        context = ssl.create_default_context(cafile=tls.ca)
        if tls.cert:
            context.load_cert_chain(tls.cert, tls.key)
        address = coordinator.process.expect(r"https://(\S+)/,")[1]
        with closing(HTTPSConnection(address, timeout=PATIENCE, context=context)) as http:
            http.request("GET", "/")
            return http.getresponse().status

    for wrong in (pki.ca, pki.foreign, pki.expired):
        assert "refused this client's TLS certificate" in denial(coordinator, wrong)
        with pytest.raises((ssl.SSLError, ConnectionError)):
            get_page(wrong)
    assert "speaks TLS" in denial(coordinator, None)
    assert_admitted(coordinator, pki.named)
    assert get_page(pki.good) == 200
    page = SimpleNamespace(address=coordinator.process.expect(r"https://(\S+)/,")[1])
    assert "does not speak gRPC" in denial(page, pki.good)
    where = ("--address", coordinator.address)
    assert "job 'job'" in cli("status", *where, *flags(pki.good)).succeeds()
    refused = cli("status", *where, *flags(pki.foreign))
    assert (refused.wait(), "refused this client's" in refused.err) == (1, True)
    assert "Traceback" not in coordinator.process.err


def test_run_hands_its_certificates_to_its_coordinator_and_its_workers(cli, pki):
    source = "import coordsvc_client as c\nwith c.connect_sync() as us: print(us.encrypted)"
    run = cli("run", "-n", 1, *flags(pki.good), "--", sys.executable, "-c", source)
    assert run.succeeds() == "[task 0] True\n"


def test_an_outage_is_not_taken_for_a_refusal(cli, pki, tmp_path):
    with pytest.raises(CoordinatorUnavailable):
        connect_sync(free_address(), **ALONE, tls=pki.good, connect_timeout=0.2).__enter__()
    service = Service(cli, f"sqlite:{tmp_path}/db", flags(pki.good))
    with connect_sync(service.address, **ALONE, tls=pki.good) as client:
        client.begin_loop()
        service.restart()
        assert client.barrier("after the restart").members == (0,)


def test_nor_is_one_behind_a_proxy_that_ends_tls(pki):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pki.good.cert, pki.good.key)
    context.set_alpn_protocols(["h2"])

    def hang_up(caller, *_):
        with suppress(OSError):
            context.wrap_socket(caller, server_side=True).close()

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), hang_up) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,)).start()
        address = f"127.0.0.1:{proxy.server_address[1]}"
        try:
            with pytest.raises(CoordinatorUnavailable):
                connect_sync(address, **ALONE, tls=pki.ca, connect_timeout=0.2).__enter__()
        finally:
            proxy.shutdown()


def self_signed(directory, key, digest):
    name, pem = x509.Name.from_rfc4514_string("CN=head"), serialization.Encoding.PEM
    dates = datetime(2000, 1, 1, tzinfo=UTC), datetime(9999, 1, 1, tzinfo=UTC)
    draft = x509.CertificateBuilder(name, name, key.public_key(), 1, *dates)
    (both := directory / "head.pem").write_bytes(
        draft.sign(key, digest).public_bytes(pem)
        + key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return TLS(both, both, both, "head")


@pytest.mark.parametrize("kind", ["Ed25519", "P-521"])
def test_a_coordinator_s_key_that_grpc_cannot_use_is_refused(cli, tmp_path, kind):
    if kind == "Ed25519":
        tls = self_signed(tmp_path, ed25519.Ed25519PrivateKey.generate(), None)
    else:
        tls = self_signed(tmp_path, ec.generate_private_key(ec.SECP521R1()), hashes.SHA256())
    run = cli("serve", "--listen=127.0.0.1:0", "--store=memory", *flags(tls))
    assert (run.wait(), f"gRPC cannot use ({kind})" in run.err) == (2, True)


def test_a_short_key_is_not_called_the_wrong_one(tmp_path):
    tls = self_signed(tmp_path, rsa.generate_private_key(65537, 1024), hashes.SHA256())
    with pytest.raises(InvalidRequest, match=r"head\.pem is too weak"):
        connect(**ALONE, tls=tls)


def test_files_that_cannot_work_are_named(pki, tmp_path):
    (text := tmp_path / "notes.txt").write_text("hello")
    for tls, said in [
        (TLS(tmp_path / "absent.pem"), "absent.pem: No such file"),
        (TLS(text), "notes.txt holds no certificate"),
        (TLS(pki.ca.ca, pki.good.cert), "go together"),
        (TLS(pki.ca.ca, pki.good.key, pki.good.cert), "good.key holds no certificate"),
        (replace(pki.good, key=pki.named.key), "named.key is not the private key of .*good.pem"),
        (TLS(None, pki.good.cert, pki.good.key), "needs the authority"),
    ]:
        with pytest.raises(InvalidRequest, match=said):
            connect(**ALONE, tls=tls)


def test_a_client_s_variables_do_not_leave_a_coordinator_without_tls(cli, pki):
    run = cli("serve", "--listen=127.0.0.1:0", "--store=memory", COORDSVC_TLS_CA=pki.ca.ca)
    assert (run.wait(), "needs a certificate" in run.err) == (2, True)
