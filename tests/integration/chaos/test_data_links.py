"""Faults on the links between real `train` processes, from the fixtures and from the command."""

import json
import sys
from pathlib import Path

import pytest

from coordsvc.chaos.inject.schedule import DATA_KINDS, KINDS
from coordsvc.chaos.record.history_file import load
from coordsvc.chaos.report.spans import spans
from tests.support.harness import NEVER

np = pytest.importorskip("numpy")
pytestmark = [pytest.mark.jax, pytest.mark.coordsvc(data_links=True, patience=120)]
WORKER = Path(__file__).with_name("train_worker.py")
# Only a timeout reveals a stall.
SHORT_TIMEOUT = 5


def command(home, step_timeout=NEVER):
    return [sys.executable, WORKER, home, step_timeout]


def assert_right_weights(home, size):
    from tests.integration.chaos.train_worker import weights_of_a_plain_loop

    for task in range(size):
        np.testing.assert_array_equal(
            np.load(home / f"final-{task}.npy"), weights_of_a_plain_loop()
        )


async def finish(cluster, home, size):
    await cluster.wait_until(lambda job: job.synced == size)
    (home / "hurry").touch()
    await cluster.wait_finished()
    assert_right_weights(home, size)


def members_of(cluster, step):
    """Of the attempt that counted."""
    return {each.step: each.members for each in cluster.rounds}[step]


@pytest.mark.slow
async def test_with_no_fault_the_weights_are_those_of_a_plain_loop(cluster, tmp_path):
    await cluster.start(command(tmp_path), 3)
    await finish(cluster, tmp_path, 3)
    assert [each.step for each in cluster.rounds] == list(range(len(cluster.rounds)))


@pytest.mark.parametrize(
    ("kind", "tasks", "size"),
    [
        ("cut-peers", (0,), 3),
        pytest.param("stall-peers", (1,), 3, marks=pytest.mark.slow),
        pytest.param("cut-link", (1, 2), 4, marks=pytest.mark.slow),
        pytest.param("stall-link", (0, 2), 3, marks=pytest.mark.slow),
        pytest.param("cut-link", (0, 1), 2, marks=pytest.mark.slow),
    ],
)
async def test_one_worker_gives_way_and_rejoins(cluster, tmp_path, kind, tasks, size):
    silent = kind.startswith("stall")
    await cluster.start(command(tmp_path, SHORT_TIMEOUT if silent else NEVER), size)
    async with cluster.when(0, after="begin_loop", step=3):
        await cluster.cut_links(*tasks, silent=silent)
    await cluster.wait_until(lambda job: job.step > 8)
    (absent,) = set(range(size)) - set(members_of(cluster, 3))
    assert absent in tasks
    assert all(absent not in each.members for each in cluster.rounds if each.step > 3)
    await cluster[absent].expect("gives way")
    await cluster.heal(tasks[0])
    await finish(cluster, tmp_path, size)

    history = cluster._rig.history
    assert [(each.kind, each.tasks, each.fired) for each in history.faults] == [(kind, tasks, True)]
    assert {each.incarnation for each in history.operations} == {1}
    rejoined = [each for each in cluster.rounds if absent in each.joined][-1]
    assert rejoined.step > 8
    row = spans(history, history.operations[-1].start)[absent]
    waits = {
        each.detail for each in row if (each.state, each.round) == ("waiting", rejoined.number)
    }
    assert {"for its peers, in a copy", "for its peers, in a sum"} <= waits


@pytest.mark.slow
async def test_a_stall_that_ends_in_time_costs_no_step(cluster, tmp_path):
    await cluster.start(command(tmp_path), 2)
    async with cluster.when(0, after="begin_loop", step=3):
        await cluster.cut_links(0, silent=True)
    (breakage,) = cluster._strikes._severed
    await cluster.wait_until(lambda _: cluster._rig.data_links.was_felt(breakage))
    assert cluster.rounds[-1].step == 3
    await cluster.heal(0)
    await finish(cluster, tmp_path, 2)
    assert [each.step for each in cluster.rounds] == list(range(len(cluster.rounds)))


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_the_command_strikes_with_each_kind(cli, tmp_path):
    flags = ("-n", 3, "--seed", 2, "--interval", 1, "--heartbeat-timeout", 2, "--duration", 200)
    flags += ("--faults", ",".join(DATA_KINDS), "--max-faults", 4, "--recover-every", 1)
    where = ("--out", tmp_path / "out")
    run = cli("chaos", *flags, *where, "--finish", "--json", "--", *command(tmp_path))
    run.expect("no more faults")
    (tmp_path / "hurry").touch()
    report = json.loads(run.succeeds())
    assert (report["job_state"], report["warnings"]) == ("finished", [])
    fired = {each["kind"]: each for each in report["faults"] if each["fired"]}
    assert {kind: len(each["tasks"]) for kind, each in fired.items()} == {
        kind: 1 + kind.endswith("link") for kind in DATA_KINDS
    }
    assert fired["cut-peers"]["rejoin_seconds"] > 0
    assert any(each.departed for each in load(tmp_path / "out/history.jsonl").rounds().values())
    assert_right_weights(tmp_path, 3)


@pytest.mark.slow
def test_by_default_the_command_leaves_the_links_alone_and_says_so(cli, tmp_path):
    flags = ("-n", 2, "--seed", 7, "--interval", 0.2, "--max-faults", 1, "--heartbeat-timeout", 2)
    run = cli("chaos", *flags, "--out", tmp_path / "out", "--json", "--", *command(tmp_path))
    report = json.loads(run.succeeds())
    assert {each["kind"] for each in report["faults"]} <= set(KINDS)
    assert "--faults" not in report["repeat"]
    assert "add --faults all" in run.err
