"""A member's end of a background join, against joiners that are plain sockets."""

import json
import socket
import struct
import threading
import weakref
from contextlib import ExitStack, closing

import numpy as np
import pytest

from coordsvc_client.jax import StepAborted
from coordsvc_client.jax._arrays.snapshot import Snapshot
from coordsvc_client.jax._mesh import feed as _feed
from coordsvc_client.jax._mesh import records
from coordsvc_client.jax._mesh.feed import Feed
from coordsvc_client.jax._mesh.follower import Busy, Follower
from coordsvc_client.jax._mesh.links import Link
from coordsvc_client.jax._mesh.records import Record, Sum
from tests.support.harness import PATIENCE, eventually

MIB = 1 << 20
# More than loopback's buffers take, so that a joiner which reads nothing is felt.
STATE_BYTES, TOTAL_BYTES = 64 * MIB, 16 * MIB


def state():
    return Snapshot.of(np.zeros(STATE_BYTES, np.uint8), 5)


@pytest.fixture
def connect():
    """Gives both ends of a new link."""
    with socket.create_server(("127.0.0.1", 0)) as listener, ExitStack() as stack:

        def make():
            joiner = Link(socket.create_connection(listener.getsockname()), "the member")
            member = Link(listener.accept()[0], "the joiner")
            return [stack.enter_context(closing(each)) for each in (member, joiner)]

        yield make


class Member:
    def __init__(self, connect):
        self.traffic = lambda: None
        self.feed, self.totals = Feed(lambda: self.traffic()), []
        self.feed.begin_attempt(state)
        self._connect = connect

    def call(self, task_id):
        self.link, joiner = self._connect()
        self.feed.admit(task_id, 0)(self.link)
        return joiner

    def step(self):
        """Says whether anybody wanted its totals."""
        if wanted := self.feed.begin_attempt(state):
            total = np.zeros(TOTAL_BYTES, np.uint8)
            self.feed.pass_on(Record(5 + len(self.totals), (0,), 0, [Sum(b"", [total])]))
            self.totals.append(weakref.ref(total))
        return wanted

    @property
    def kept(self):
        return TOTAL_BYTES * sum(each() is not None for each in self.totals)


@pytest.fixture
def member(connect, monkeypatch):
    monkeypatch.setattr(_feed, "_SILENCE", 10 * PATIENCE)
    made = Member(connect)
    yield made
    made.feed.close()


def test_frozen_joiners_share_a_bounded_backlog_and_are_then_cut_off(member):
    for task_id in range(3):
        member.call(task_id)
    kept = []
    eventually(lambda: not member.step() or kept.append(member.kept))
    assert max(kept) == STATE_BYTES
    assert member.kept == 0


def test_a_frozen_joiner_is_cut_off_even_if_nothing_piles_up(member, monkeypatch):
    monkeypatch.setattr(_feed, "_SILENCE", 0.1)
    member.call(1)
    assert member.feed.begin_attempt(state)
    eventually(lambda: not member.feed.begin_attempt(state))


def test_a_member_holds_one_snapshot_at_a_time(member):
    member.call(1)
    member.step()
    link = member.call(2)
    member.step()
    with pytest.raises(Busy):
        Follower(lambda _: link, state()).take(PATIENCE)


def test_a_member_that_runs_no_step_says_that_it_is_busy(member):
    early = member.call(1)
    member.feed.close()
    for link in (early, member.call(2)):
        with pytest.raises(Busy):
            Follower(lambda _, link=link: link, state()).take(PATIENCE)


def test_a_member_is_not_silent_while_it_makes_its_snapshot(member, monkeypatch):
    monkeypatch.setattr(_feed, "_LONGEST_PAUSE", 0.01)
    made, leaves = threading.Event(), Snapshot.leaves
    monkeypatch.setattr(Snapshot, "leaves", lambda each: made.wait(PATIENCE) and leaves(each))
    link = member.call(1)
    member.step()
    follower = Follower(lambda _: link, state())
    eventually(lambda: follower.received > 3)
    made.set()
    assert follower.take(PATIENCE).step == 5
    follower.close()


def test_a_joiner_that_hangs_up_costs_nothing_more(member):
    link = member.call(1)
    member.feed.begin_attempt(state)
    follower = Follower(lambda _: link, state())
    assert follower.take(PATIENCE).step == 5
    follower.close()
    eventually(lambda: not member.feed.begin_attempt(state))


def test_it_sends_nothing_more_while_the_ring_moves_bytes(member, monkeypatch):
    monkeypatch.setattr(_feed, "_LONGEST_PAUSE", 10 * PATIENCE)
    sent, ring_waits = [], threading.Event()

    def traffic():
        if not ring_waits.is_set():
            sent.append(member.link.sent)
        return len(sent)

    member.traffic = traffic
    link = member.call(1)
    member.step()
    eventually(lambda: sent)
    follower = Follower(lambda _: link, state())
    eventually(lambda: follower.received == sent[0])
    looks = len(sent)
    eventually(lambda: len(sent) > looks + 5)
    assert set(sent) == {sent[0]}
    ring_waits.set()  # Still in a sum, as a spare is for most of a step.
    assert follower.take(PATIENCE).step == 5
    follower.close()


@pytest.mark.parametrize(
    "description",
    [
        "{",
        [5, [0], 0, 0],
        [5, [0], 0, 0, [["zz", []]]],
        [5, [0], 0, 0, [["", [["object", 1]]]]],
        [5, [0], 0, 0, [["", [["float32", 2**60]]]]],
    ],
)
def test_a_damaged_description_ends_the_feed(connect, description):
    member, joiner = connect()
    text = (description if isinstance(description, str) else json.dumps(description)).encode()
    member.socket.sendall(struct.pack("!I", len(text)) + text)
    with pytest.raises(StepAborted, match="the member sent a damaged description of a step"):
        records.receive_description(joiner, _feed.WaitLimit(PATIENCE))
