"""TLS between workers.

Each makes a certificate of its own, and peers learn its fingerprint through the coordinator. So
workers need no certificates for their addresses, which change with every preemption.
"""

import hashlib
import secrets
import socket
import ssl
import tempfile
from collections.abc import Callable
from datetime import UTC, datetime

from coordsvc_client.jax._errors import StepAborted
from coordsvc_client.jax._mesh.links import Link, WaitLimit, await_links, hang_up

_NOT_YET = (ssl.SSLWantReadError, ssl.SSLWantWriteError)
_BURST_BYTES = 1 << 20


class TlsLink(Link):
    """OpenSSL moves one record a call, so each method goes on until the socket would block."""

    def _send(self, data: memoryview) -> int:
        return _repeat(self.socket.send, data, min(len(data), _BURST_BYTES))

    def _receive(self, into: memoryview) -> int:
        """Unless it fills `into`, it leaves nothing in OpenSSL, where `poll` would not see it."""
        return _repeat(super()._receive, into, len(into))


def _repeat(move: Callable[[memoryview], int], buffer: memoryview, enough: int) -> int:
    moved = 0
    try:
        while moved < enough:
            moved += move(buffer[moved:])
    except _NOT_YET:
        pass
    except (ConnectionError, ssl.SSLEOFError):
        # The next call fails too. These bytes must be counted, or the link would seem to lose data.
        if not moved:
            raise
    return moved


def new_identity() -> tuple[ssl.SSLContext, str]:
    """A listener's context, and its certificate's fingerprint."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "coordsvc worker")])
    for_ever = datetime(2000, 1, 1, tzinfo=UTC), datetime(9999, 1, 1, tzinfo=UTC)
    draft = x509.CertificateBuilder(name, name, key.public_key(), 1, *for_ever)
    certificate, pem = draft.sign(key, hashes.SHA256()), serialization.Encoding.PEM
    # Python takes a key only from a file, so it gets there under a password that is then forgotten.
    locked = serialization.BestAvailableEncryption(password := secrets.token_hex(32).encode())
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version, context.num_tickets = ssl.TLSVersion.TLSv1_3, 0
    with tempfile.NamedTemporaryFile() as file:
        file.write(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, locked))
        file.write(certificate.public_bytes(pem))
        file.flush()
        context.load_cert_chain(file.name, password=password)
    return context, certificate.fingerprint(hashes.SHA256()).hex()


def answer(caller: socket.socket, context: ssl.SSLContext) -> ssl.SSLSocket | None:
    """Its handshake is yet to be done. None if it has gone already."""
    try:
        return context.wrap_socket(caller, server_side=True, do_handshake_on_connect=False)
    except OSError:
        hang_up(caller)
        return None


def call(link: Link, fingerprint: str, limit: WaitLimit) -> Link:
    """Takes over a link that has just connected."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE  # The fingerprint decides.
    try:
        secure = context.wrap_socket(link.socket, do_handshake_on_connect=False)
        link = TlsLink(secure, link.peer)
        while not _shakes_hands(secure):
            await_links(limit, receiving=link)
        if hashlib.sha256(secure.getpeercert(binary_form=True) or b"").hexdigest() != fingerprint:
            raise StepAborted(f"what answered in place of {link.peer} has another certificate")
    except BaseException as error:
        link.close()
        if isinstance(error, OSError):
            raise StepAborted(f"TLS with {link.peer} failed: {error.strerror}") from None
        raise
    return link


def _shakes_hands(secure: ssl.SSLSocket) -> bool:
    try:
        secure.do_handshake()
    except _NOT_YET:
        return False
    return True
