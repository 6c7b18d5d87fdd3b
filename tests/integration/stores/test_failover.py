"""Two real coordinators on a real three-member etcd, with real workers that must not notice."""

import signal
from contextlib import closing
from http.client import HTTPConnection

import pytest

from tests.support.harness import PATIENCE, eventually, process_state, status_at
from tests.support.health import serves


def get(coordinator, target):
    address = coordinator.process.expect(r"http://(\S+)/,")[1]
    with closing(HTTPConnection(address, timeout=PATIENCE)) as http:
        http.request("GET", target)
        response = http.getresponse()
        return response.status, response.read().decode()


@pytest.fixture
def pair(etcd, service):
    """The leader, and the standby."""

    def start(*flags, members=etcd.members):
        leader = service(etcd.spec_for(members), *flags)
        leader.process.expect("INFO leading")
        standby = service(etcd.spec_for(members), *flags)
        standby.process.expect(f"standing by, while process {leader.process.pid} on")
        return leader, standby

    return start


@pytest.mark.slow
def test_kill_the_leader_and_then_stop_its_successor(pair, team, cli):
    leader, standby = pair("--http-listen", "127.0.0.1:0")
    assert (serves(leader), serves(standby)) == (True, False)
    assert (get(leader, "/")[0], get(standby, "/")[0]) == (200, 503)
    assert "coordsvc_leading 1.0" in get(leader, "/metrics")[1]
    assert "coordsvc_leading 0.0" in get(standby, "/metrics")[1]
    workers = team(standby, leader)
    status = cli("status", "--address", f"{standby.address},{leader.address}")
    assert "3 of 3 tasks synced" in status.succeeds()
    partial = cli("status", "--address", standby.address)
    assert partial.wait() == 1
    assert "give every coordinator's --address" in partial.err

    leader.kill()
    leader.start()
    successor, other = eventually(
        lambda: next(
            (two for two in [(standby, leader), (leader, standby)] if serves(two[0])), None
        )
    )
    successor.process.expect("restored 1 job")
    workers.advances()

    successor.stop()
    other.process.expect("restored 1 job")
    workers.advances()
    workers.finishes_undisturbed()


def test_pause_the_leader(pair, team):
    leader, standby = pair()
    workers = team(leader, standby)
    leader.process.signal(signal.SIGSTOP)
    eventually(lambda: process_state(leader.process.pid) == "T")
    standby.process.expect("INFO leading")
    workers.advances()
    assert status_at(f"{leader.address},{standby.address}", "job").synced == 3

    leader.process.signal(signal.SIGCONT)
    leader.process.expect("no longer leading: its lease has expired")
    leader.process.expect(f"standing by, while process {standby.process.pid} on")
    assert not serves(leader)
    workers.advances()
    workers.finishes_undisturbed()


@pytest.mark.slow
def test_kill_the_etcd_member_that_leads_and_is_in_use(etcd, pair, team):
    victim = etcd.raft_leader()
    workers = team(*pair(members=sorted(etcd.members, key=lambda each: each is not victim)))
    victim.kill()
    assert etcd.raft_leader() is not victim
    workers.advances()
    workers.finishes_undisturbed()


@pytest.mark.slow
def test_lose_and_regain_the_quorum(etcd, pair, team):
    leader, standby = pair()
    workers = team(leader, standby)
    for member in etcd.members[:2]:
        member.kill()
    leader.process.expect("no longer leading: etcd has not renewed its lease")
    stalled_at = workers.rounds
    for each in (leader, standby):
        each.process.expect("standing by, until etcd answers with a quorum")
        assert not serves(each)
    assert workers.rounds == stalled_at
    etcd.revive()
    workers.advances()
    workers.finishes_undisturbed()
