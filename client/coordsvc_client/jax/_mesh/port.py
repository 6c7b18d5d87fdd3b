"""A worker's data port, and the handshake that guards it.

    listener: the magic, which holds the protocol's version, and a nonce
    caller:   its purpose, the round, both task ids and a nonce, signed together with the above
    listener: its own signature of all that, or it hangs up

Signatures are HMAC-SHA256 under the job's secret, which is itself never sent here. With TLS, all
that happens inside it, and the caller first checks the fingerprint of the listener's certificate.
"""

import enum
import errno
import hmac
import os
import selectors
import socket
import ssl
import struct
import threading
import time
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import ExitStack, suppress
from typing import NamedTuple

from coordsvc_client import InvalidRequest
from coordsvc_client.jax._errors import StepAborted
from coordsvc_client.jax._executor import detach
from coordsvc_client.jax._mesh import tls
from coordsvc_client.jax._mesh.links import Link, WaitLimit, await_links, hang_up
from coordsvc_client.jax._tracing import Tracer

PROTOCOL = 2
"""Of all that workers say to each other, here and through the coordinator."""
_MAGIC = b"coordsvc data %d\n" % PROTOCOL
_NONCE_BYTES = 16
_SIGNATURE_BYTES = 32
_REQUEST = struct.Struct(f"!BQII{_NONCE_BYTES}s")
# A peer answers within one round trip, so it is the idle callers that are pushed out.
_MAX_STRANGERS = 128
CONNECT_TIMEOUT = 10.0


class Purpose(enum.IntEnum):
    RING = 1
    COPY = 2
    PING = 3
    CALL_BACK = 4
    PARAMETERS = 5
    FEED = 6
    DIGESTS = 7
    MATES = 8


class Endpoint(NamedTuple):
    task_id: int
    host: str
    port: int
    fingerprint: str = ""
    """Of its certificate, if it uses TLS."""

    def __str__(self) -> str:
        return f"task {self.task_id} at {self.host} port {self.port}"


Admit = Callable[[int, int], Callable[[Link], None] | None]
"""Given a caller's task id and round, it returns who takes the link, or None to refuse it."""


class DataPort:
    def __init__(
        self,
        host: str,
        task_id: int,
        secret: bytes,
        *,
        encrypted: bool = False,
        tracer: Tracer | None = None,
    ) -> None:
        self._tls: ssl.SSLContext | None = None
        fingerprint = ""
        if encrypted:
            self._tls, fingerprint = tls.new_identity()
        try:
            family, *_, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
            self._listener = socket.create_server(address, family=family, backlog=1024)
        except (OSError, UnicodeError) as error:
            raise InvalidRequest(
                f"cannot listen for other workers on {host!r} ({error}); "
                "set data_host to an address of this machine, with no port"
            ) from None
        bound = self._listener.getsockname()
        self.endpoint = Endpoint(task_id, bound[0], bound[1], fingerprint)
        if self.endpoint.host in ("0.0.0.0", "::"):
            self._listener.close()
            raise InvalidRequest(
                f"data_host {host!r} is no address that other workers can call; name one interface"
            )
        self._secret = secret
        self._tracer = tracer or Tracer()
        self._lock = threading.Lock()
        self._services: dict[int, Admit | None] = {}
        self._strangers: dict[socket.socket, bytearray] = {}
        self._stop_signal, self._stop = socket.socketpair()
        self._serving = detach("coordsvc-data-port", self._serve)

    def serve(self, purpose: Purpose, admit: Admit | None) -> None:
        """None refuses all. When this returns, the former `admit` is no longer in use."""
        with self._lock:
            self._services[purpose] = admit

    def close(self) -> None:
        with self._stop, suppress(OSError):  # Its thread may have failed, and logged why.
            self._stop.send(b"\0")
        wait([self._serving])
        self._services.clear()

    def dial(self, peer: Endpoint, purpose: Purpose, round_number: int, limit: WaitLimit) -> Link:
        if bool(peer.fingerprint) != bool(self._tls):
            raise StepAborted(
                f"only one of this worker and {peer} uses TLS; give it to all or none"
            )
        link = _connect(peer, limit, self._tracer)
        if peer.fingerprint:
            link = tls.call(link, peer.fingerprint, limit)
        try:
            greeting = link.receive(len(_MAGIC) + _NONCE_BYTES, limit)
            if not greeting.startswith(_MAGIC):
                raise StepAborted(f"something else answered in place of {peer}")
            request = _REQUEST.pack(
                purpose, round_number, self.endpoint.task_id, peer.task_id, os.urandom(_NONCE_BYTES)
            )
            link.send(request + self._sign(b"call", greeting + request), limit)
            proof = link.receive(_SIGNATURE_BYTES, limit)
            if not hmac.compare_digest(proof, self._sign(b"answer", greeting + request)):
                raise StepAborted(f"what answered in place of {peer} lacks the job's secret")
        except BaseException:
            link.close()
            raise
        return link

    def _sign(self, role: bytes, said: bytes | bytearray) -> bytes:
        return hmac.digest(self._secret, role + said, "sha256")

    def _serve(self) -> None:
        self._listener.setblocking(False)
        with self._listener, self._stop_signal, selectors.DefaultSelector() as selector:
            for each in (self._listener, self._stop_signal):
                selector.register(each, selectors.EVENT_READ)
            while self._stop_signal not in (ready := [key.fileobj for key, _ in selector.select()]):
                for stranger in self._strangers.keys() & ready:
                    self._hear(stranger, selector)
                if self._listener in ready:
                    self._accept(selector)
            for each in (self._listener, *self._strangers):
                hang_up(each)

    def _accept(self, selector: selectors.BaseSelector) -> None:
        if len(self._strangers) >= _MAX_STRANGERS:
            hang_up(self._forget(next(iter(self._strangers)), selector))
        try:
            stranger = self._listener.accept()[0]
        except OSError:
            time.sleep(0.01)  # Out of descriptors, the listener would be ready again at once.
            return
        stranger.setblocking(False)
        if self._tls is not None:
            if (secure := tls.answer(stranger, self._tls)) is None:
                return
            stranger = secure
        selector.register(stranger, selectors.EVENT_READ)
        self._strangers[stranger] = bytearray()
        self._hear(stranger, selector)

    def _hear(self, stranger: socket.socket, selector: selectors.BaseSelector) -> None:
        said = self._strangers[stranger]
        whole = len(_MAGIC) + _NONCE_BYTES + _REQUEST.size + _SIGNATURE_BYTES
        try:
            if not said:
                if isinstance(stranger, ssl.SSLSocket):
                    stranger.do_handshake()
                said += _MAGIC + os.urandom(_NONCE_BYTES)
                stranger.send(said)
            said += (news := stranger.recv(whole - len(said)))
        except (BlockingIOError, ssl.SSLWantReadError):
            return
        except OSError:
            news = b""
        if news and len(said) < whole:
            return
        self._forget(stranger, selector)
        if not (news and self._admit(stranger, said)):
            hang_up(stranger)

    def _admit(self, caller: socket.socket, said: bytearray) -> bool:
        signed, signature = said[:-_SIGNATURE_BYTES], said[-_SIGNATURE_BYTES:]
        if not hmac.compare_digest(signature, self._sign(b"call", signed)):
            return False
        purpose, round_number, sender, receiver, _ = _REQUEST.unpack(signed[-_REQUEST.size :])
        with self._lock:
            admit = self._services.get(purpose) if receiver == self.endpoint.task_id else None
            if admit is None or (take := admit(sender, round_number)) is None:
                return False
            try:
                link = (tls.TlsLink if self._tls else Link)(caller, f"task {sender}")
                caller.send(self._sign(b"answer", signed))
            except OSError:
                return False
            take(link)
        return True

    def _forget(self, stranger: socket.socket, selector: selectors.BaseSelector) -> socket.socket:
        selector.unregister(stranger)
        del self._strangers[stranger]
        return stranger


def _connect(peer: Endpoint, limit: WaitLimit, tracer: Tracer) -> Link:
    host, port = tracer.route(peer.task_id, peer.host, peer.port)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with ExitStack() as unless_connected:
        try:
            link = Link(unless_connected.enter_context(socket.socket(family)), str(peer))
            code = link.socket.connect_ex((host, port))
        except OSError as error:
            raise StepAborted(f"cannot connect to {peer}: {error.strerror}") from None
        if code == errno.EINPROGRESS:
            # The peer's kernel answers this, so no slow step excuses a long wait.
            await_links(limit.at_most(CONNECT_TIMEOUT), sending=link)
            code = link.socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if code:
            raise StepAborted(f"cannot connect to {peer}: {os.strerror(code)}")
        unless_connected.pop_all()
    return link
