from itertools import islice

import pytest

from coordsvc.chaos.inject.schedule import KINDS, schedule


def first(count, seed, kinds=KINDS, tasks=8):
    return list(islice(schedule(seed, kinds, tasks, 4.0, 1.0, 4.0), count))


def test_a_seed_gives_the_same_faults_in_every_release():
    assert [(each.kind, each.tasks) for each in first(4, seed=7, tasks=4)] == [
        ("pause", (2,)),
        ("kill-all", (0, 1, 2, 3)),
        ("preempt-all", (0, 1, 2, 3)),
        ("cut-all", (0, 1, 2, 3)),
    ]
    assert first(50, seed=7) == first(50, seed=7, kinds=KINDS[::-1]) != first(50, seed=8)


def test_each_kind_has_a_turn_before_any_has_two():
    faults = first(2 * len(KINDS), seed=1)
    for start in (0, len(KINDS)):
        assert {each.kind for each in faults[start : start + len(KINDS)]} == set(KINDS)


@pytest.mark.parametrize(("tasks", "sizes"), [(1, {1}), (2, {2}), (3, {2}), (6, {2, 3, 4, 5})])
def test_several_is_more_than_one_and_less_than_all_where_it_can_be(tasks, sizes):
    assert {len(each.tasks) for each in first(200, 1, ["kill-several"], tasks)} == sizes


def test_outages_fall_on_both_sides_of_their_timeouts():
    for kind, timeout in (("cut", 1.0), ("cut-all", 1.0), ("pause", 4.0), ("blackhole", 4.0)):
        assert 30 < sum(each.seconds > timeout for each in first(100, 1, [kind])) < 70
