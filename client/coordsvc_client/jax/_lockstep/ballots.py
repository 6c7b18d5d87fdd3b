"""What members tell each other at the barriers of a round.

Each travels as a JSON object of the fields that are not at their defaults. So the usual ballot is
no payload at all, which the coordinator handles fastest.
"""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields
from typing import TypeVar

from coordsvc_client import Release
from coordsvc_client.jax._checkpoint.policy import SaveStatus, Unusable


@dataclass(frozen=True)
class Card:
    """At exchange_addresses. Joiners have one, and a source that has news of a stop."""

    address: tuple[str, int, str] | None = None
    step: int | None = None
    """The latest that it holds or can restore."""
    unusable: Unusable | None = None
    """From a cold job's source: the checkpoint that it claimed cannot be restored."""
    stop: int | None = None
    """The job has reached the step at which it was stopped."""
    progress: tuple[int, float | None, int | None] | None = None
    """Under `train_diloco`: how far it is through the window."""


@dataclass(frozen=True)
class LinkReport:
    """At connect_ring and check_links."""

    unreachable: tuple[int, ...] = ()
    problem: str = ""
    """With the first of them."""


@dataclass(frozen=True)
class StateReport:
    """In a ballot or at compare_states, and at compare_leaves if the states differ."""

    digest: str = ""
    synced_since: int = 0
    """The round in which it last joined."""
    leaves: tuple[int, ...] = ()
    """Each one's digest."""


@dataclass(frozen=True)
class Ballot(SaveStatus, StateReport):
    """At end_loop."""

    stop: bool = False
    may_compile: bool = False
    """It votes in `step.commit()`, in a step with a joiner."""
    shards: tuple[int, ...] | None = None
    """What it passed to `step.shards`, unless that is what all passed in the last step."""
    step_seconds: float | None = None
    """Under `train_diloco` at adaptive pace: what its inner steps take."""
    objection: str | None = None
    """Why its attempt failed, if it did. The fields below come with it."""
    sent: int | None = None
    """Bytes to the next member, unless that link failed."""
    starved_at: int | None = None
    """Bytes from the last member, if it then waited for more in vain."""
    late: bool = False
    """It took so long to reach a sum that the others may have stopped waiting."""
    strikes: int = 0
    """Votes since the last commit that found data lost on one of its links."""


Payload = Card | LinkReport | Ballot | StateReport
_P = TypeVar("_P", bound=Payload)


def encode(payload: Payload) -> bytes | None:
    if payload == (blank := type(payload)()):
        return None
    said = {name: each for name, each in asdict(payload).items() if each != getattr(blank, name)}
    if isinstance(payload, Card):
        said["unusable"] = payload.unusable  # Protocol 1 reads this before it refuses the job.
    return json.dumps(said).encode()


def decode(kind: Callable[..., _P], release: Release) -> dict[int, _P]:
    """Of the members that said anything."""

    def read(data: bytes) -> _P:
        known = {each.name for each in fields(kind())}
        said = {name: each for name, each in json.loads(data).items() if name in known}
        return kind(**{name: tuple(x) if isinstance(x, list) else x for name, x in said.items()})

    return {task_id: read(data) for task_id, data in release.payloads.items()}
