import random

from coordsvc_proto.taskset import TaskSet


def test_it_agrees_with_python_s_sets():
    chance = random.Random(0)
    for _ in range(500):
        one, other = ({chance.randrange(20) for _ in range(chance.randrange(25))} for _ in "ab")
        ours, theirs = TaskSet.of(one), TaskSet.of(other)
        assert (list(ours), len(ours), bool(ours)) == (sorted(one), len(one), bool(one))
        assert {each for each in range(-1, 22) if each in ours} == one
        assert ours | theirs == TaskSet.of(one | other)
        assert ours & theirs == TaskSet.of(one & other)
        assert ours - theirs == TaskSet.of(one - other)


def test_its_text_is_short():
    assert str(TaskSet.of([3, 3])) == "task 3"
    assert str(TaskSet.of([7, 0, 1, 2])) == "tasks 0-2, 7"
    assert str(TaskSet.of(range(0, 2000, 2))).endswith("20, 22 and 988 more")
