"""Addresses, as people type them."""

import re
from typing import NamedTuple

from coordsvc_proto.checks import Invalid

DEFAULT_PORT = 8479
DEFAULT_ADDRESS = f"127.0.0.1:{DEFAULT_PORT}"

_SCHEME = re.compile(r"([a-z][a-z0-9+.-]*):///?", re.IGNORECASE)
_HOST_PORT = re.compile(r"(?:\[(?P<ipv6>[^\]]*)\]|(?P<host>[^:]*?))\s*(?::\s*(?P<port>[^:]*))?")
_HOST_NAME = re.compile(r"(?:[\w-]{1,63}\.)*[\w-]{1,63}\.?")


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_addresses(text: str, source: str = "address") -> list[Address]:
    """Reads a comma-separated list. `source` says where the text came from, for errors."""
    if not isinstance(text, str):
        raise Invalid(f"{source} must be a str such as 'host:8479', not {type(text).__name__}")
    parts = [part for part in text.split(",") if part.strip()]
    return [parse_address(part, source) for part in parts or [text]]


def parse_address(
    text: str, source: str, *, any_port: bool = False, default_port: int = DEFAULT_PORT
) -> Address:
    def wrong(problem: str) -> Invalid:
        return Invalid(
            f"{source} {text!r} {problem}; write it as host:port, or [::1]:port for IPv6"
        )

    rest = text.strip()
    if scheme := _SCHEME.match(rest):
        if scheme[1].lower() not in ("http", "grpc", "tcp", "dns"):
            raise wrong(f"has the scheme {scheme[1]!r}, which this release does not speak")
        rest = rest[scheme.end() :]
    rest = rest.removesuffix("/")
    if _is_ipv6(rest):
        # Is ::1:8479 a host, or a host and a port? Guessing would dial the wrong machine.
        host, _, last = rest.rpartition(":")
        if last.isdigit() and _is_ipv6(host):
            raise wrong("may or may not end in a port")
        return Address(rest, default_port)
    parts = _HOST_PORT.fullmatch(rest)
    if parts is None:
        raise wrong(_why_unsplittable(rest))
    if parts["ipv6"] is not None:
        host = parts["ipv6"]
        if not _is_ipv6(host):
            raise wrong("has no IPv6 address in its brackets")
    else:
        host = parts["host"]
        if not host or host.isdigit():
            raise wrong("has no host")
        if not _HOST_NAME.fullmatch(host):
            raise wrong("has an invalid host name")
    port = parts["port"]
    if port is None:
        return Address(host, default_port)
    lowest = 0 if any_port else 1
    if not (re.fullmatch(r"[0-9]{1,5}", port) and lowest <= int(port) <= 65535):
        raise wrong(f"has no port from {lowest} to 65535")
    return Address(host, int(port))


def _why_unsplittable(text: str) -> str:
    if unclosed := text.count("[") - text.count("]"):
        return "has no closing bracket" if unclosed > 0 else "has no opening bracket"
    if re.search(r"\]\s*[^\s:]", text):
        return "has no colon after its closing bracket"
    return "has too many colons"


def _is_ipv6(text: str) -> bool:
    import ipaddress  # Few programs need it, and it is slow to load.

    try:
        ipaddress.IPv6Address(text)
    except ValueError:
        return False
    return True
