"""Copies the state from one worker to another: a description in JSON, then each array's bytes."""

import json
import struct
from collections.abc import Sequence

from coordsvc_client.jax._arrays.leaves import HostArray, Leaf, bytes_of, empty, to_host
from coordsvc_client.jax._arrays.snapshot import Snapshot, leaves_from_json, leaves_to_json
from coordsvc_client.jax._errors import StepAborted
from coordsvc_client.jax._mesh.links import Link, Patience

_LENGTH = struct.Struct("!I")


def send_state(link: Link, state: Snapshot, patience: Patience) -> None:
    leaves = state.leaves()
    description = json.dumps({"step": state.step, "leaves": leaves_to_json(leaves)}).encode()
    link.send(_LENGTH.pack(len(description)) + description, patience)
    for leaf, value in zip(leaves, state.values, strict=True):
        if leaf.has_data:
            link.send(bytes_of(to_host(value)), patience)


def receive_state(link: Link, step: int, like: Snapshot, patience: Patience) -> Snapshot:
    [length] = _LENGTH.unpack(link.receive(_LENGTH.size, patience))
    try:
        theirs, leaves = _read_description(link.receive(length, patience))
    except (ValueError, RecursionError) as error:
        raise StepAborted(f"{link.peer} sent a damaged description of its state: {error}") from None
    if theirs != step:
        raise StepAborted(f"{link.peer} holds step {theirs}, not {step}")

    def read(index: int) -> HostArray:
        data = empty(leaves[index].shape, leaves[index].dtype)
        link.receive_into(bytes_of(data), patience)
        return data

    return like.replaced(step, leaves, "the job's state", read)


def _read_description(text: bytes) -> tuple[int, list[Leaf]]:
    match json.loads(text):
        case {"step": int(step), "leaves": leaves}:
            return step, leaves_from_json(leaves)
    raise ValueError("it lacks the step or the leaves")


def providers(joiner: int, sources: Sequence[int], joiners: Sequence[int]) -> list[int]:
    """Whom to ask for the state, in order.

    The first `len(sources)` joiners get a source each. Later ones ask earlier joiners too, so that
    the holders double with each copy, and one source can start a large job.
    """
    turn = joiners.index(joiner)
    holders = len(sources)
    while holders * 2 <= len(sources) + turn:
        holders *= 2
    first = [*sources, *joiners][len(sources) + turn - holders]
    offset = turn % len(sources)
    return list(dict.fromkeys([first, *sources[offset:], *sources[:offset]]))
