"""Who may call: the token, and TLS, for the gRPC port and the HTTP port alike."""

import base64
import hashlib
import hmac
import ssl
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

import grpc

from coordsvc.server.streams import Context
from coordsvc_proto.net.credentials import Certificates


@dataclass(frozen=True)
class Access:
    token: str | None = field(default=None, repr=False)
    tls: Certificates | None = None
    """With `ca`, each client must show a certificate that it signed."""
    insecure: bool = False
    """Any address may be listened on, even with no way to tell who calls."""

    @property
    def is_guarded(self) -> bool:
        return bool(self.token) or self.is_mutual

    @property
    def is_mutual(self) -> bool:
        return bool(self.tls and self.tls.ca)

    def admits(self, authorization: str | bytes) -> bool:
        """Takes the header's value. A browser can send the token only as a password."""
        if not self.token:
            return True
        raw = authorization.encode() if isinstance(authorization, str) else authorization
        scheme, _, given = raw.strip().partition(b" ")
        if scheme.lower() == b"basic":
            try:
                given = base64.b64decode(given).partition(b":")[2]
            except ValueError:
                return False
        elif scheme.lower() != b"bearer":
            return False
        # Digests, so that the time taken does not give away the length either.
        digests = (hashlib.sha256(each).digest() for each in (given.strip(), self.token.encode()))
        return hmac.compare_digest(*digests)

    def add_port(self, server: grpc.aio.Server, address: str) -> int:
        if self.tls is None:
            return server.add_insecure_port(address)
        ca, key, cert = self.tls.contents
        assert key is not None
        assert cert is not None
        credentials = grpc.ssl_server_credentials([(key, cert)], ca, ca is not None)
        return server.add_secure_port(address, credentials)

    def ssl_context(self) -> ssl.SSLContext | None:
        if (tls := self.tls) is None:
            return None
        assert tls.key is not None
        assert tls.cert is not None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(tls.cert.path, tls.key.path)
        if tls.ca is not None:
            context.load_verify_locations(tls.ca.path)
            context.verify_mode = ssl.CERT_REQUIRED
        return context


OPEN = Access()


class TokenCheck(grpc.aio.ServerInterceptor):
    """It sees a call before any of its messages is read, and methods added later are covered."""

    def __init__(self, access: Access, open_methods: dict[str, Any]) -> None:
        """`open_methods` has the handlers that callers without the token get, by method."""
        self._access = access
        self._open_methods = open_methods

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        given = dict(handler_call_details.invocation_metadata).get("authorization", "")
        if self._access.admits(given):
            return await continuation(handler_call_details)
        return self._open_methods.get(handler_call_details.method) or _REFUSALS[bool(given)]


def _refusal(details: str) -> Any:
    async def refuse(_: object, context: Context) -> None:
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, details)

    return grpc.stream_stream_rpc_method_handler(refuse)


_REFUSALS = {False: _refusal("no token was given"), True: _refusal("the token is wrong")}
