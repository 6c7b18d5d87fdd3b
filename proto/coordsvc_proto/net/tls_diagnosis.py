"""Tells refused credentials from an outage. gRPC reports a failed TLS handshake as the latter."""

import re
import socket
from typing import Literal, NamedTuple

import grpc

from coordsvc_proto import wire
from coordsvc_proto.net.address import Address
from coordsvc_proto.net.credentials import Certificates

_PROBE_TIMEOUT = 2.0
_SIGNS = {
    "CERTIFICATE_VERIFY_FAILED": (
        "has a certificate that this client does not trust; check the TLS authority, the "
        "certificate's dates, and both clocks"
    ),
    "Hostname Verification|is not in peer certificate": (
        "has a certificate for another name; connect by a name in it, or give the TLS server name"
    ),
    "WRONG_VERSION_NUMBER": "does not speak TLS; give it a certificate, or connect without TLS",
    "missing selected ALPN": "does not speak gRPC; give the port of --listen",
}
_WANTS_TLS = "speaks TLS; give its authority as TLS(ca), --tls-ca or COORDSVC_TLS_CA"
_WANTS_A_CERTIFICATE = (
    "refused this client's TLS certificate, or its lack of one; give one that is in date, signed "
    "by the authority that it trusts, allowed for clients, and with an RSA, P-256 or P-384 key"
)
_HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0"


def why_denied(
    address: Address,
    tls: Certificates | None,
    code: grpc.StatusCode,
    details: str,
    *,
    reached_before: bool = False,
) -> str | None:
    """Words that follow the address in a message; None if trying again may help."""
    if code in (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED):
        return f"refused access ({details}); check COORDSVC_TOKEN or the token file"
    if code is not grpc.StatusCode.UNAVAILABLE or "Connection refused" in details:
        return None
    if details == wire.NOT_LEADING:
        return None
    for sign, meaning in _SIGNS.items():
        if tls is not None and re.search(sign, details):
            return meaning
    # What is left is a connection that just closed, as one does in any outage. That ends no job
    # that has been running, and a new client looks for itself.
    if reached_before:
        return None
    first = _handshake(address, tls)
    if tls is None:
        return None if first.outcome == "failed" else _WANTS_TLS
    if first.outcome != "turned away":
        return None
    # A proxy that ends TLS hangs up too, while what is behind it is down. But in TLS 1.2, a
    # handshake succeeds only if the certificate is accepted.
    if _handshake(address, tls, version_1_2=True).shaken:
        return None
    return _WANTS_A_CERTIFICATE if _handshake(address, tls).outcome == "turned away" else None


class _Probe(NamedTuple):
    outcome: Literal["served", "turned away", "failed"]
    shaken: bool


def _handshake(address: Address, tls: Certificates | None, *, version_1_2: bool = False) -> _Probe:
    """It sends no secret, so it need not verify the server."""
    import ssl

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    if version_1_2:
        context.maximum_version = ssl.TLSVersion.TLSv1_2
    shaken = False
    try:
        if tls and tls.cert and tls.key:
            context.load_cert_chain(tls.cert.path, tls.key.path)
        with (
            socket.create_connection(address, _PROBE_TIMEOUT) as plain,
            context.wrap_socket(plain) as secure,
        ):
            # In TLS 1.3 the server's answer to a certificate comes after the handshake.
            shaken = True
            secure.sendall(_HTTP2_PREFACE)
            return _Probe("served" if secure.recv(1) else "turned away", shaken)
    except TimeoutError:
        return _Probe("served" if shaken else "failed", shaken)
    except OSError as error:
        return _Probe("turned away" if shaken or "ALERT" in str(error) else "failed", shaken)
