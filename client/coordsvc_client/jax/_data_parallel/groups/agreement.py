"""Makes one event of what happened in each of a group's processes. It does no I/O.

Each process runs the same machine, in a ring with its counterparts in the other groups. Given the
same events, the machines make the same decisions, so all of them enter a collective or none does.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from coordsvc_client import CoordinationError
from coordsvc_client.jax._lockstep import events as on

TOPIC = "train"
Word = Sequence[Any]
"""What has happened, and its details, as JSON gives them back."""

# These follow from a release, which is the same for all that hear it.
_RELEASES = on.Voted | on.CardsExchanged | on.ReportsExchanged | on.DigestsExchanged
_TRUMPS = (on.LeftOut, on.NothingToWaitFor, on.CopyFailed, on.RestoreFailed, on.StepFailed)


def word_for(event: on.Event, group_rank: int) -> Word:
    details: Any
    if isinstance(event, on.RoundBegan):
        details = {"claimed": event.claimed, "stop": event.stop}
    elif isinstance(event, on.LinksTried):
        details = [(peer - group_rank, problem) for peer, problem in event.problems.items()]
    elif isinstance(event, on.DigestsTaken):
        details = event.digests
    else:
        details = None if isinstance(event, _RELEASES) else asdict(event)
    return type(event).__name__, details


def merged(own: on.Event, words: Sequence[Word], group_rank: int) -> on.Event:
    if not all(hasattr(on, kind) for kind, _ in words):
        raise out_of_step(words)
    for trump in _TRUMPS:
        if found := [trump(**details) for kind, details in words if kind == trump.__name__]:
            # A process that waited in vain tells most about a bad link.
            return min(found, key=lambda each: getattr(each, "starved_at", None) is None)
    details = same_place(words)
    match own:
        case on.RoundBegan():
            stop = min(filter(None, (each["stop"] for each in details)), default=None)
            return replace(own, claimed=min(each["claimed"] for each in details), stop=stop)
        case on.LoopEnded():
            return on.LoopEnded(min(each["claimed"] for each in details))
        case on.LinksTried():
            return on.LinksTried({peer + group_rank: x for each in details for peer, x in each})
        case on.DigestsTaken():
            return replace(own, digests=tuple(map(combined, zip(*details, strict=True))))
        case on.StepReady():
            return _ready(details)
        case on.StepFinished():
            seconds = max(each["compute_seconds"] for each in details)
            return on.StepFinished(_ready([each["ready"] for each in details]), seconds)
        case on.Rechecked():
            return on.Rechecked(**min(details, key=lambda each: each["problem"] is None))
        case on.Surveyed():
            return on.Surveyed(**min(details, key=lambda each: each["is_training"]))
    return own


def same_place(words: Sequence[Word]) -> list[Any]:
    """Their details, if all tell of the same."""
    if len({kind for kind, _ in words}) > 1:
        raise out_of_step(words)
    return [details for _, details in words]


def out_of_step(words: Sequence[Word]) -> CoordinationError:
    places = {kind: rank for rank, (kind, _) in reversed(list(enumerate(words)))}
    said = (f"rank {rank} {_PLACES.get(kind, f'is at {kind}')}" for kind, rank in places.items())
    return one_sided(", while ".join(sorted(said)))


def one_sided(what: str) -> CoordinationError:
    return CoordinationError(
        f"the processes of this group have parted ways, so it must restart: {what}. All of them "
        "must make the same sums, and commit, raise StepAborted or exit alike"
    )


def combined(digests: Sequence[int]) -> int:
    return int.from_bytes(hashlib.blake2b(repr(tuple(digests)).encode(), digest_size=8).digest())


def _ready(details: Sequence[Any]) -> on.StepReady:
    counts = {count for each in details for count in each["shards"]}
    return on.StepReady(any(each["stop"] for each in details), tuple(sorted(counts)))


_PLACES = {
    "sum": "is in a sum",
    "end": "has made its last sum",
    "exit": "exits",
    "StepFailed": "has given up the step",
    "StepFinished": "has returned from step_fn",
    "StepReady": "is in step.commit()",
}
