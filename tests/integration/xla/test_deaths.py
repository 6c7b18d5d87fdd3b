"""jaxlib's client through kills, freezes and restarts."""

import signal

import pytest

from tests.integration.xla.stock import all_pass, connect_all, outcomes
from tests.support.harness import NEVER, eventually, free_address

pytestmark = pytest.mark.jax

# With these, only a closed connection can show a death.
NO_TIMEOUTS = ("--heartbeat-timeout", NEVER, "--reconnect-grace", NEVER)


def kill(puppet):
    puppet.signal(signal.SIGKILL)
    assert puppet.wait() == -signal.SIGKILL


def restart_in_mid_step(address, processes, victim, begin="begin_loop"):
    """Takes three processes and a spare, and returns the three that are left."""
    *three, spare = processes
    connect_all(address, three)
    all_pass(three, begin)
    kill(three[victim])
    assert spare.connect(address, victim)() is None
    three[victim] = spare
    return three


@pytest.mark.slow
def test_a_restart_deadlocks_jaxs_own_service(puppets):
    host, *processes = puppets(5)
    three = restart_in_mid_step(host.serve(3, recoverable=True), processes, 1)
    names = ("end_loop", "begin_loop", "end_loop")
    waits = [each.barrier(name, timeout=2000) for each, name in zip(three, names, strict=True)]
    assert [error.partition(":")[0] for error in outcomes(waits)] == ["DEADLINE_EXCEEDED"] * 3


@pytest.mark.parametrize(("victim", "begin"), [(1, "begin_loop"), (0, "top")])
def test_a_restarted_process_rejoins_at_the_begin_barrier(serve, puppets, victim, begin):
    processes = puppets(4)
    coordinator = serve(3, *NO_TIMEOUTS, *("--jax-begin-barrier", begin) * (begin == "top"))
    three = restart_in_mid_step(coordinator.jax_address, processes, victim, begin)
    restarted, (first, second) = three[victim], (p for p in three if p is not three[victim])
    assert "no record of the set-up barrier" in restarted.barrier("end_loop")()
    rejoining, ending = restarted.barrier(begin), first.barrier("end_loop")

    coordinator.await_task(victim, state="unsynced", incarnation=2, waiting_at="begin_loop")
    coordinator.await_task(1 - victim, state="synced", waiting_at="end_loop")
    assert coordinator.task(2).holding_up

    assert outcomes([ending, second.barrier("end_loop")]) == [None, None]
    all_pass([first, second], begin)
    assert rejoining() is None
    all_pass(three, "end_loop")
    assert not any(outcomes(each.call("shutdown") for each in three))
    assert coordinator.status().state == "finished"


def test_survivors_go_on_when_a_connection_closes(serve, puppets):
    a, b, c = three = puppets(3)
    coordinator = serve(3, *NO_TIMEOUTS)
    connect_all(coordinator.jax_address, three)
    all_pass(three, "begin_loop")
    waits = [b.barrier("end_loop"), c.barrier("end_loop")]
    for task_id in (1, 2):
        coordinator.await_task(task_id, waiting_at="end_loop")
    kill(a)
    assert outcomes(waits) == [None, None]
    assert coordinator.task(0).state == "lost"


@pytest.mark.slow
def test_a_frozen_process_is_lost_and_aborts_when_it_wakes(serve, puppets):
    (frozen,) = puppets(1)
    coordinator = serve(1, "--heartbeat-timeout", 4)
    connect_all(coordinator.jax_address, [frozen])
    all_pass([frozen], "begin_loop")
    frozen.signal(signal.SIGSTOP)
    assert "silent" in coordinator.await_task(0, state="lost").last_error
    frozen.signal(signal.SIGCONT)
    assert frozen.wait() != 0


def test_one_death_ends_all_if_unrecoverable(serve, puppets):
    a, b, late = puppets(3)
    coordinator = serve(2, *NO_TIMEOUTS, "--jax-unrecoverable")
    connect_all(coordinator.jax_address, [a, b])
    all_pass([a, b], "both are polling")
    kill(b)
    assert a.wait() != 0
    assert "task 1 is not recoverable, and was lost" in a.err
    # It is told at once, where an error without JAX's details would make it try again.
    late.start(f"connect({coordinator.jax_address!r}, 1, init_timeout={NEVER})")
    assert late.wait() != 0
    assert "coordsvc delete jax" in late.err


def test_after_a_coordinators_restart_new_processes_start_afresh(serve, puppets, tmp_path):
    old, new = puppets(2)
    flags = ("--store", f"sqlite:{tmp_path / 'db'}", "--recovery-grace", NEVER)
    address = free_address()
    coordinator = serve(1, *flags, listen=address)
    connect_all(address, [old])
    all_pass([old], "begin_loop")
    assert old.do("key_value_set", "address", "old") is None
    kill(coordinator.process)
    assert old.wait() != 0

    connecting = new.connect(address, 0)
    coordinator = serve(1, *flags, listen=address)
    assert connecting() is None
    assert new.do("key_value_set", "address", "new") is None
    all_pass([new], "begin_loop")
    assert eventually(coordinator.status).round == 2
    assert "the coordinator restarted" in coordinator.task(0).last_error
