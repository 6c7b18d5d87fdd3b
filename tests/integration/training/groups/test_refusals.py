"""Groups that cannot work are refused before the first step, with both values."""

import pytest

from coordsvc_client import InvalidRequest
from coordsvc_client.jax import train_ps
from tests.integration.training.team import ZERO, count_shards


async def test_a_group_that_is_not_jax_s_processes(team):
    with pytest.raises(InvalidRequest, match="process 0 of JAX's 1, but rank 1 of a group of 2"):
        await team(2, group_size=2).start(1, ZERO, count_shards, 1)


async def test_parameter_servers_take_no_groups(team):
    (job := team(2, group_size=2)).train = lambda *given: train_ps(*given, optimizer=None)
    with pytest.raises(InvalidRequest, match="train_ps takes no groups, and group_size is 2"):
        await job.start(0, ZERO, count_shards, 1)


def refusals(workers):
    assert all(each.wait() for each in workers)
    return "".join(each.err for each in workers)


@pytest.mark.slow
def test_several_processes_of_jax_without_groups(start, serve):
    source = """
        with connect_sync() as client, distributed(client, "gloo"):
            train_sync(client, zeros(), counting, 1)
    """
    said = refusals(start(serve(), source, size=2, COORDSVC_GROUP_SIZE="1"))
    assert "task 1 is process 1 of JAX's 2, but rank 0 of a group of 1; give every" in said


@pytest.mark.slow
def test_groups_that_are_sharded_differently(start, serve):
    source = """
        with connect_sync() as client, distributed(client, "gloo"):
            state = {"w": spread(np.zeros((4, 4)), *[None] * client.group, "x")}
            train_sync(client, state, lambda state, step: print("stepped") or state, 1)
    """
    first, _, *others = start(serve(), source, size=4)
    said = refusals(others)
    assert "sharding['w'] is 'shards of which rank 0 has [0:4, 0:1], [0:4, 1:2]" in said
    assert "here, but 'shards of which rank 0 has [0:1, 0:4], [1:2, 0:4]" in said
    assert "stepped" in first.succeeds()
    assert "stepped" not in others[0].out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        ("zeros(), counting, 1, seed=TASK", "seed is 1 here, but 0 in another process"),
        (
            "zeros(), lambda x, _: spread(np.zeros(8, np.int32)), 1",
            "the leaf 'root' began as shards of which rank 0 has [0:2], [2:4]",
        ),
        ("zeros(), counting, 5, start=TASK", "its group's processes have different steps"),
        (
            "zeros(), lambda x, step: sys.exit(0) if TASK else counting(x, step), 1",
            "rank 0 is in a sum, while rank 1 exits",
        ),
        (
            "{'own': TASK}, lambda x, _: x, 1, checkpoints=Checkpoints(__file__ + '-saves')",
            "the leaf 'own' differs between the group's processes",
        ),
    ],
)
def test_a_group_at_odds_with_itself(start, serve, call, complaint):
    source = f"""
        with connect_sync() as client, distributed(client, "gloo"):
            train_sync(client, {call})
    """
    assert complaint in refusals(start(serve(), source, size=2))
