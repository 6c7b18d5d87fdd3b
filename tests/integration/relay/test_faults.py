"""Deaths above, below and of the relay. With an endless grace period, nobody may drop out."""

import signal
import threading
from functools import partial
from types import SimpleNamespace

import pytest

from benchmarks.sockets import lasting_address
from coordsvc_client import CoordinatorUnavailable, connect_sync
from coordsvc_client._session import transport
from coordsvc_proto.net import backoff, failover
from tests.support.harness import NEVER, PATIENCE, eventually, process_state

IDLE = "import coordsvc_client as c\nwith c.connect_sync() as us: us.begin_loop(); input()"


def freeze(process):
    process.signal(signal.SIGSTOP)
    eventually(lambda: process_state(process.pid) == "T")


def noting_an_answer(heard, original=failover._Watch.statuses):
    def statuses(*arguments):
        for status in original(*arguments):
            heard.set()
            yield status

    return statuses


@pytest.mark.slow
def test_the_relay_its_stream_and_the_coordinator_die_unnoticed(
    service, relay, proxy, team, tmp_path
):
    coordinator = service(f"sqlite:{tmp_path}/db")
    front = relay(link := proxy(coordinator.address), coordinator)
    workers = team(front)
    front.kill()
    front.start()
    workers.advances()
    assert link.connections
    link.close()
    front.process.expect("lost the stream")
    workers.advances()
    coordinator.restart()
    front.process.expect("(?s)lost the stream.*lost the stream")
    workers.advances()
    workers.finishes_undisturbed()


@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_a_task_moves_to_its_next_address_and_back(serve, relay, monkeypatch, fault):
    # The stream's own pings must not be what notices.
    monkeypatch.setattr(transport, "open_channel", partial(transport.open_channel, patience=NEVER))
    coordinator = serve("--reconnect-grace", NEVER, "--heartbeat-timeout", 2)
    front, watched = relay(coordinator), threading.Event()
    monkeypatch.setattr(failover._Watch, "statuses", noting_an_answer(watched))
    both = f"{front.address},{coordinator.address}"
    with connect_sync(both, job="job", task_id=0, num_tasks=1) as client:
        session = client._caller.session
        client.begin_loop()
        assert watched.wait(PATIENCE)
        front.kill() if fault == "kill" else freeze(front.process)
        assert client.barrier("without the relay").members == (0,)
        assert session.relayed is None
        front.start() if fault == "kill" else front.process.signal(signal.SIGCONT)
        eventually(lambda: session.relayed)
        assert client.barrier("with it again").members == (0,)


def test_a_relay_that_is_cut_off_lets_its_tasks_go_within_the_grace(
    serve, relay, proxy, monkeypatch
):
    # With these clocks stopped, nothing else ends the relay's hold on the task.
    monkeypatch.setattr(backoff, "_FIRST_ATTEMPT", NEVER)
    stopped = (
        "from types import SimpleNamespace\nfrom coordsvc.relay import uplink\n"
        "uplink.time = SimpleNamespace(monotonic=lambda: 0.0)"
    )
    coordinator = serve("--reconnect-grace", 0.2)
    front = relay(link := proxy(coordinator.address), patch=stopped)
    both = f"{front.address},{coordinator.address}"
    with connect_sync(both, job="job", observer=True, connect_timeout=None) as client:
        session = client._caller.session
        assert session.relayed
        link.close()
        front.process.expect("lost the stream")
        eventually(lambda: session.relayed is None)
        assert client.kv.increment("n") == 1


def test_a_killed_task_is_lost_without_a_ping(serve, relay, script):
    front = relay(serve("--reconnect-grace", 0, "--heartbeat-timeout", NEVER))
    worker = script(IDLE, **front.variables())
    front.await_task(0, state="synced")
    worker.signal(signal.SIGKILL)
    front.await_task(0, state="lost")


@pytest.mark.slow
def test_a_frozen_task_is_lost_by_the_timeouts_of_a_coordinator_that_starts_later(
    serve, relay, script
):
    patient = (
        "from coordsvc.relay import relay\nfrom coordsvc_proto.admin import Timeouts\n"
        f"relay.DEFAULT_TIMEOUTS = Timeouts({NEVER}, 0)"
    )
    front = relay(later := SimpleNamespace(address=lasting_address()), patch=patient)
    with pytest.raises(CoordinatorUnavailable):
        connect_sync(front.address, job="job", observer=True, connect_timeout=0).__enter__()
    serve("--reconnect-grace", 0.5, "--heartbeat-timeout", 2, listen=later.address)
    front.process.expect("relaying to")
    worker = script(IDLE, **front.variables())
    front.await_task(0, state="synced")
    freeze(worker)
    front.await_task(0, state="lost")


@pytest.mark.slow
def test_the_relay_follows_a_takeover_from_a_frozen_leader(etcd, service, relay, team):
    leader = service(etcd.spec_for(etcd.members))
    leader.process.expect("INFO leading")
    standby = service(etcd.spec_for(etcd.members))
    no_pings = (
        "from functools import partial\nfrom coordsvc.relay import uplink\n"
        f"uplink.open_with = partial(uplink.open_with, patience={NEVER})"
    )
    front = relay(standby, leader, patch=no_pings)
    workers = team(front)
    freeze(leader.process)
    front.process.expect(f"relaying to {standby.address}")
    workers.advances()
    workers.finishes_undisturbed()
