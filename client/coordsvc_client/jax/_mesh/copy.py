"""Copies the state from one worker to another: a description in JSON, then each array's bytes."""

import json
import struct
import threading
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from functools import partial

from coordsvc_client.jax._arrays.digests import leaf_digests
from coordsvc_client.jax._arrays.leaves import HostArray, Leaf, bytes_of, empty
from coordsvc_client.jax._arrays.shards import read_ahead
from coordsvc_client.jax._arrays.snapshot import Snapshot, leaves_from_json, leaves_to_json
from coordsvc_client.jax._errors import StepAborted
from coordsvc_client.jax._executor import detach
from coordsvc_client.jax._mesh.links import Link, WaitLimit

_Send = Callable[[Link, Snapshot, WaitLimit], None]


def send_state(link: Link, state: Snapshot, limit: WaitLimit) -> None:
    leaves = state.leaves()
    description = json.dumps({"step": state.step, "leaves": leaves_to_json(leaves)}).encode()
    link.send_sized(description, limit)
    arrays = (value for leaf, value in zip(leaves, state.values, strict=True) if leaf.has_data)
    for slabs in read_ahead(arrays):
        for slab in slabs:
            link.send(bytes_of(slab), limit)


def receive_state(link: Link, step: int | None, like: Snapshot, limit: WaitLimit) -> Snapshot:
    """Of that step, or of any."""
    try:
        theirs, leaves = _read_description(link.receive_sized(limit))
    except (ValueError, RecursionError) as error:
        raise StepAborted(f"{link.peer} sent a damaged description of its state: {error}") from None
    if step not in (None, theirs):
        raise StepAborted(f"{link.peer} holds step {theirs}, not {step}")

    def read(index: int, rows: range) -> HostArray:
        shape = leaves[index].shape
        data = empty((len(rows), *shape[1:]) if shape else (), leaves[index].dtype)
        link.receive_into(bytes_of(data), limit)
        return data

    return like.replaced(theirs, leaves, "the job's state", read)


def send_digests(link: Link, state: Snapshot, limit: WaitLimit) -> None:
    link.send(_digests_format(state).pack(*leaf_digests(state)), limit)


def differing_leaves(link: Link, own: Snapshot, limit: WaitLimit) -> list[str]:
    """The names of those whose digests are not the peer's, which it works out meanwhile."""
    ours, form = leaf_digests(own), _digests_format(own)
    theirs = form.unpack(link.receive(form.size, limit))
    return [name for name, x, y in zip(own.names(), ours, theirs, strict=True) if x != y]


def _digests_format(state: Snapshot) -> struct.Struct:
    return struct.Struct(f"!{len(state.values)}Q")


def _read_description(text: bytes) -> tuple[int, list[Leaf]]:
    match json.loads(text):
        case {"step": int(step), "leaves": leaves}:
            return step, leaves_from_json(leaves)
    raise ValueError("it lacks the step or the leaves")


class Offer:
    """Serves a round's state or its digests to its joiners, in the background, once it is given."""

    def __init__(self, joiners: Iterable[int], round_number: int, timeout: float) -> None:
        self._joiners = set(joiners)
        self._served: set[tuple[int, _Send]] = set()
        self._round_number = round_number
        self._timeout = timeout
        self._lock = threading.Lock()
        self._states: dict[_Send, Snapshot] = {}
        self._settled: dict[_Send, threading.Event] = {
            each: threading.Event() for each in (send_state, send_digests)
        }
        self._take_snapshot: Callable[[], Snapshot | None] | None = None
        self._withdrawn = False

    def admit(self, sender: int, round_number: int) -> Callable[[Link], None] | None:
        return self._admit(sender, round_number, send_state)

    def admit_for_digests(self, sender: int, round_number: int) -> Callable[[Link], None] | None:
        return self._admit(sender, round_number, send_digests)

    def give(self, state: Snapshot) -> None:
        for send in self._settled:
            self._settle(send, state)

    def give_on_demand(self, snapshot: Callable[[], Snapshot | None], compared: Snapshot) -> None:
        """For a state that is donated during the round, so that a snapshot of it costs a pause."""
        self._take_snapshot = snapshot
        self._settle(send_digests, compared)

    def meet_demand(self) -> None:
        """Takes the snapshot, if a joiner waits for one. Call it between donations."""
        with self._lock:
            is_wanted = any(send is send_state for _, send in self._served)
            if is_wanted and self._take_snapshot and (state := self._take_snapshot()):
                self._take_snapshot = None
                self._settle(send_state, state)

    def withdraw(self) -> None:
        with self._lock:
            self._withdrawn, self._states, self._take_snapshot = True, {}, None
        for each in self._settled.values():
            each.set()

    def _settle(self, send: _Send, state: Snapshot) -> None:
        self._states[send] = state
        self._settled[send].set()

    def _admit(self, sender: int, round_number: int, send: _Send) -> Callable[[Link], None] | None:
        is_due = round_number == self._round_number and sender in self._joiners
        if not is_due or (sender, send) in self._served:
            return None
        with self._lock:
            self._served.add((sender, send))  # Each call holds a thread until the round ends.
        return partial(self._start_sending, send)

    def _start_sending(self, send: _Send, link: Link) -> None:
        detach("coordsvc-copy", partial(self._send, send, link))

    def _send(self, send: _Send, link: Link) -> None:
        def is_settled(seconds: float) -> bool:
            self.meet_demand()
            return self._settled[send].wait(seconds)

        limit = WaitLimit(self._timeout, lambda: "the round is over" if self._withdrawn else None)
        with closing(link), suppress(StepAborted):  # The joiner reports it, if it is alive.
            if limit.wait(is_settled) and (state := self._states.get(send)) is not None:
                send(link, state, limit)
