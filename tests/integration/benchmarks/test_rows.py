"""coordsvc's rows, small and on real processes. Nothing here depends on how long they take."""

import os
import signal
import subprocess
import sys
from importlib.util import find_spec

import pytest

from benchmarks.processes import ROOT, Failed, Processes, is_running
from benchmarks.results import Row
from benchmarks.rounds import Arrangement, Job
from benchmarks.sections import barrier, diloco, growth, step_round, training
from benchmarks.sections.parameter_server import pauses, rate, tables, transfer
from benchmarks.settings import Settings
from benchmarks.slow_link import ROUND_TRIP
from benchmarks.strikes import Strike, trial
from benchmarks.systems import ASYNC, BLOCKING, DRIVER, Workload
from benchmarks.turns import Turn, take_turns
from tests.support.harness import PATIENCE, eventually
from tests.support.namespace import Namespace

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks read /proc")


def measured(section, directory, sizes, system):
    rows = list(section.measure(Settings(directory, True, sizes, [system], chosen_seconds=0.02)))
    assert [row.failure for row in rows if not row.samples] == []
    return rows


@pytest.mark.parametrize("section", [barrier, step_round], ids=["barrier", "round"])
@pytest.mark.sampled(2)
def test_barrier_rounds_of_both_clients(section, tmp_path):
    rows = measured(section, tmp_path, [5], "coordsvc")
    assert [row.system for row in rows] == [ASYNC.label, BLOCKING.label]
    for row in rows:
        assert all(row.cost(name) > 0 for name in ("coordinator_cpu", "client_cpu", "memory"))
        assert row.verdict == "not judged"


def test_the_driver_speaks_the_protocol_through_restarts(tmp_path):
    _, steady, _, with_restarts = measured(growth, tmp_path, [300], "coordsvc-driver")
    assert min(steady.median, with_restarts.median) > 300 * len("end_loop")


def test_the_driver_ends_rounds_in_one_trip_and_in_two():
    with Processes(PATIENCE) as processes:
        job = Job(processes, Arrangement(DRIVER, 20, tasks_a_stream=8))
        job.join()
        for workload in (Workload.END, Workload.LOOP, Workload.END):
            assert len(job.run(4, workload).samples) == 2


def test_real_clients_are_counted_as_they_connect():
    with Processes(PATIENCE) as processes:
        job = Job(processes, Arrangement(ASYNC, 6))
        job.join()
        assert job.attempts() >= 6


def test_a_kill_under_the_launcher():
    with trial(Strike(BLOCKING, launched=True), 0, PATIENCE) as started:
        assert started.stall() > 0


@pytest.mark.jax
@pytest.mark.slow
@pytest.mark.parametrize("section", [training.step_cost, training.copies, training.aborts])
def test_the_rows_of_training(section, tmp_path):
    rows = list(section(Settings(tmp_path, quick=True)))
    assert [row.failure for row in rows if not row.samples] == []
    assert rows[0].verdict in ("met", "MISS")


@pytest.mark.jax
@pytest.mark.slow
@pytest.mark.parametrize("section", [rate, transfer, tables, pauses], ids=lambda x: x.__name__)
def test_the_rows_of_parameter_servers(section, tmp_path):
    if section is transfer:
        Namespace().close()  # It skips the test where Ray cannot be confined.
    rows = list(section.measure(Settings(tmp_path, quick=True)))
    assert [row.failure for row in rows if not row.samples] == []
    assert {row.verdict for row in rows} - {""} <= {"met", "MISS"}


@pytest.mark.jax
@pytest.mark.slow
@pytest.mark.timeout(400)
@pytest.mark.skipif(not find_spec("torchft"), reason="needs the torchft extra")
@pytest.mark.skipif(not os.access("/dev/net/tun", os.W_OK), reason="needs TUN devices")
def test_the_rows_of_diloco(tmp_path):
    Namespace().close()  # It skips the test where there are no namespaces.
    link, *rows = diloco.measure(Settings(tmp_path, quick=True))
    assert [row.failure for row in (link, *rows) if not row.samples] == []
    assert {row.verdict for row in rows} - {""} <= {"met", "MISS"}
    assert link.checks[0].value >= ROUND_TRIP  # No load can shorten it.


def test_a_crash_becomes_a_row_and_ends_the_other_processes(tmp_path):
    bystanders = []

    def crash():
        with Processes(PATIENCE) as processes:
            bystanders.append(processes.python("-c", "input()"))
            processes.python("-c", "raise OSError('no room')")
            bystanders[0].expect("never")

    row = Row("what", "system", 1, "layout")
    take_turns([Turn([row], crash)], Settings(tmp_path), repeats=3)
    assert row.failure == "a process exited with 1: OSError: no room"
    assert [is_running(each.pid) for each in bystanders] == [False]


def test_a_hang_times_out():
    with pytest.raises(Failed, match="timed out"), Processes(0) as processes:
        processes.python("-c", "input()").expect("never")


def test_nothing_outlives_a_benchmark_that_is_killed():
    program = (
        "from benchmarks.processes import Processes\n"
        "with Processes(60) as processes:\n"
        "    print('started', processes.python('-c', 'import signal; signal.pause()').pid)\n"
        "    input()"
    )
    with Processes(PATIENCE) as processes:
        benchmark = processes.python("-c", program)
        pid = int(benchmark.expect("started"))
        assert is_running(pid)
        benchmark.signal(signal.SIGKILL)
        eventually(lambda: not is_running(pid))


@pytest.mark.parametrize("module", ["failover", "memory"])
def test_a_mistyped_argument_is_refused(module):
    command = [sys.executable, "-m", f"benchmarks.{module}", "oops"]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=PATIENCE)
    assert ended.returncode == 2
    assert "oops" in ended.stderr
