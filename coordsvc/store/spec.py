"""Stores, as people name them."""

import os.path
from pathlib import Path

from coordsvc.store.base import Store
from coordsvc.store.etcd import EtcdStore
from coordsvc.store.memory import MemoryStore
from coordsvc.store.sqlite import SqliteStore
from coordsvc_proto.checks import Invalid
from coordsvc_proto.net.address import parse_address
from coordsvc_proto.net.credentials import Certificates

DEFAULT_STORE = "sqlite:./coordsvc.db"
_ETCD_PORT = 2379


def parse_store(spec: str, tls: Certificates | None = None) -> Store:
    """The store that `--store` names. Nothing is opened until it is loaded."""
    kind, colon, rest = spec.strip().partition(":")
    if tls is not None and kind.lower() != "etcd":
        raise Invalid("--etcd-ca is for --store etcd://HOSTS/PREFIX; give that, or leave it out")
    match kind.lower():
        case "memory" if not colon:
            return MemoryStore()
        case "sqlite":
            return SqliteStore(_sqlite_path(rest.strip()))
        case "etcd":
            return _etcd_store(rest, tls)
    raise Invalid(f"--store {spec!r} is no store; give sqlite:PATH, etcd://HOSTS/PREFIX or memory")


def _etcd_store(text: str, tls: Certificates | None) -> EtcdStore:
    if "@" in text:  # Refused before any message repeats it.
        raise Invalid("--store etcd: takes no user or password; use --etcd-cert and --etcd-key")
    hosts, _, prefix = text.removeprefix("//").partition("/")
    members = [each for each in hosts.split(",") if each.strip()]
    if not (text.startswith("//") and members and prefix.strip("/")) or "://" in text:
        raise Invalid(
            "--store etcd: takes the members, with no scheme, and then a prefix for the keys; "
            "write it as etcd://host1:2379,host2:2379,host3:2379/coordsvc"
        )
    addresses = [parse_address(each, "etcd member", default_port=_ETCD_PORT) for each in members]
    return EtcdStore(addresses, prefix.strip("/"), tls)


def _sqlite_path(text: str) -> Path:
    if text == ":memory:":
        raise Invalid("--store sqlite: takes a file's path; for none, give --store memory")
    # Tools disagree on whether sqlite:///name is in the root or in the working directory.
    if not text or text.startswith("//"):
        raise Invalid(
            "--store sqlite: takes a plain path; write it as sqlite:jobs.db or sqlite:/data/jobs.db"
        )
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path's raises for an unknown user.)
