"""Stores, as people name them."""

import os.path
from pathlib import Path

from coordsvc.store.base import Store
from coordsvc.store.memory import MemoryStore
from coordsvc.store.sqlite import SqliteStore
from coordsvc_proto.checks import Invalid

DEFAULT_STORE = "sqlite:./coordsvc.db"


def parse_store(spec: str) -> Store:
    """The store that `--store` names. Nothing is opened until it is loaded."""
    kind, colon, rest = spec.strip().partition(":")
    match kind.lower():
        case "memory" if not colon:
            return MemoryStore()
        case "sqlite":
            return SqliteStore(_sqlite_path(rest.strip()))
    raise Invalid(f"--store {spec!r} is no store; give sqlite:PATH or memory")


def _sqlite_path(text: str) -> Path:
    if text == ":memory:":
        raise Invalid("--store sqlite: takes a file's path; for none, give --store memory")
    # Tools disagree on whether sqlite:///name is in the root or in the working directory.
    if not text or text.startswith("//"):
        raise Invalid(
            "--store sqlite: takes a plain path; write it as sqlite:jobs.db or sqlite:/data/jobs.db"
        )
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path's raises for an unknown user.)
