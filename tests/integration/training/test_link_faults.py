"""Who gives way, from what the members have reported."""

import itertools

import pytest

from coordsvc_client.jax._lockstep.ballots import Ballot
from coordsvc_client.jax._lockstep.link_faults import (
    lossy_links,
    peers_to_ping,
    repeat_offenders,
    who_gives_way,
)


def leavers(size, is_cut, holders=None):
    members = range(size)
    unreachable = {
        each: [peer for peer in peers_to_ping(members, each) if is_cut(each, peer)]
        for each in members
    }
    return set(who_gives_way(members, unreachable, members if holders is None else holders))


@pytest.mark.parametrize("size", [3, 4, 9, 100])
@pytest.mark.parametrize(
    "is_cut",
    [lambda a, b: a == 1, lambda a, b: b == 1, lambda a, b: 1 in (a, b)],
    ids=["it cannot call", "it cannot be called", "both"],
)
def test_a_bad_worker_goes_and_its_neighbours_stay(size, is_cut):
    assert leavers(size, is_cut) == {1}


def test_a_bad_link_costs_the_end_without_the_state():
    assert leavers(4, lambda a, b: {a, b} == {1, 2}, holders=[0, 2, 3]) == {1}
    assert leavers(4, lambda a, b: {a, b} == {1, 2}, holders=[0, 1, 3]) == {2}


def test_a_bad_link_that_the_ring_does_not_use_costs_nobody():
    assert leavers(6, lambda a, b: {a, b} == {0, 3}) == set()


@pytest.mark.parametrize("size", [5, 8, 100])
def test_the_smaller_side_of_a_partition_goes_at_once(size):
    few = set(range(1, 1 + size // 4 + 1))
    assert leavers(size, lambda a, b: (a in few) != (b in few)) == few


def test_the_last_holder_stays_with_those_that_it_reaches():
    assert leavers(5, lambda a, b: (a < 2) != (b < 2), holders=[0]) == {2, 3, 4}


def test_whatever_links_of_four_fail_the_rest_can_form_a_ring_and_have_the_state():
    links = list(itertools.permutations(range(4), 2))
    for fails in itertools.product([False, True], repeat=len(links)):
        cut = set(itertools.compress(links, fails))
        for holders in ([2], range(4)):
            gone = leavers(4, lambda *link, cut=cut: link in cut, holders)
            rest = [each for each in range(4) if each not in gone]
            assert cut.isdisjoint(zip(rest, rest[1:] + rest[:1], strict=True)), cut
            assert set(rest) & set(holders), cut


def test_only_the_link_that_lost_bytes_is_blamed():
    ballots = {
        0: Ballot(objection="", sent=900, starved_at=300),
        1: Ballot(objection="", sent=600, starved_at=100),
        2: Ballot(objection="", sent=300, starved_at=600),
    }
    assert lossy_links([0, 1, 2], ballots) == [(0, 1)]


def test_one_loss_is_forgiven_and_then_the_end_with_more_of_them_goes():
    assert repeat_offenders([(0, 1)], {}) == {}
    assert repeat_offenders([(0, 1)], {0: Ballot(strikes=2), 1: Ballot(strikes=1)}) == {0: [1]}
