"""`coordsvc chaos` against real workers."""

import json
import re
import shlex
import signal
import subprocess
import sys
import textwrap

import pytest

from coordsvc.chaos.inject.schedule import DATA_KINDS, KINDS, RELAY_KINDS
from coordsvc.chaos.record.history_file import load
from coordsvc.chaos.report.shell import pasteable
from tests.support.harness import ROOT, is_dead

QUICK = ("--interval", 0.2, "--heartbeat-timeout", 1, "--reconnect-grace", 0.3, "--join-timeout", 2)
LOOP = """
    import os, time, coordsvc_client
    print("pid", os.getpid())
    with coordsvc_client.connect_sync({connect}) as client:
        {first}
        for rnd in client.loop():
            with rnd:
                time.sleep(0.02)
                client.barrier("end_loop")
"""


@pytest.fixture
def chaos(cli, tmp_path):
    def start(*flags, source=None, steps=10**6, out="out", **variables):
        program = [ROOT / "tests/integration/processes/loop_worker.py", tmp_path, steps, 0.02]
        if source is not None:
            program = ["-c", textwrap.dedent(source)]
        where = ("--out", tmp_path / out)
        return cli("chaos", *QUICK, *where, *flags, "--", sys.executable, *program, **variables)

    return start


def looping(connect="", first="pass"):
    return LOOP.format(connect=connect, first=first)


def assert_all_reaped(tmp_path):
    pids = re.findall(r"pid (\d+)", (tmp_path / "out/output.log").read_text())
    assert pids
    assert all(map(is_dead, pids))


@pytest.mark.timeout(400)
@pytest.mark.slow
def test_a_short_soak_of_eight_workers(chaos, cli, tmp_path):
    run = chaos("-n", 8, "--seed", 3, "--duration", 300, "--max-faults", 2 * len(KINDS), "--json")
    run.popen.wait(380)
    report = json.loads(run.succeeds())
    assert (report["result"], report["warnings"]) == ("passed", [])
    assert {each["kind"] for each in report["faults"] if each["fired"]} == set(KINDS)
    assert report["steps_committed"] > 0
    assert report == json.loads((tmp_path / "out/verdict.json").read_text())
    assert json.loads(cli("chaos", "--check", tmp_path / "out", "--json").succeeds()) == report
    history = load(tmp_path / "out/history.jsonl")
    assert {"lost", "rejoined", "exited"} <= {each.event for each in history.events}
    assert {"UNSYNCED", "PREEMPTED"} & {each.outcome for each in history.operations}
    assert history.memory


@pytest.mark.slow
def test_relays_are_killed_and_frozen_and_nobody_drops_out(chaos, cli, tmp_path):
    flags = ("--faults", ",".join(RELAY_KINDS), "--max-faults", 2, "--seed", 1, "--json")
    run = chaos("-n", 4, "--relays", 2, *flags, "--reconnect-grace", 3600)
    report = json.loads(run.succeeds())
    assert {each["kind"] for each in report["faults"] if each["fired"]} == set(RELAY_KINDS)
    assert all(each["tasks"] in ([0, 2], [1, 3]) for each in report["faults"])
    assert "--relays 2" in report["repeat"]
    assert "SIGKILL to relay" in (tmp_path / "out/timeline.html").read_text()
    history = load(tmp_path / "out/history.jsonl")
    assert any(each.kind == "disconnect" for each in history.operations)
    assert not any(each.departed for each in history.rounds().values())


@pytest.mark.slow
def test_the_coordinator_dies_with_a_release_unsent_and_nobody_drops_out(chaos, tmp_path):
    flags = ("--faults", "coordinator", "--max-faults", 2, "--recover-every", 1, "--seed", 1)
    chaos("-n", 3, *flags, "--heartbeat-timeout", 60).succeeds()
    history = load(tmp_path / "out/history.jsonl")
    assert any("stored but unsent" in each.detail for each in history.faults)
    assert not any(each.departed for each in history.rounds().values())


@pytest.mark.slow
def test_the_printed_command_repeats_the_faults(chaos, cli, tmp_path):
    def faults(name):
        report = json.loads((tmp_path / name / "verdict.json").read_text())
        return [(each["kind"], each["tasks"], each["detail"]) for each in report["faults"]]

    flags = ("-n", 3, "--max-faults", 3, "--faults", "Kill, CUT")
    said = chaos(*flags, source=looping('job="its own name"')).succeeds()
    assert "PASSED: all 7 guarantees held\nfaults: 3 fired\n" in said
    assert_all_reaped(tmp_path)
    _, _, *words = shlex.split(json.loads((tmp_path / "out/verdict.json").read_text())["repeat"])
    cli("chaos", "--out", tmp_path / "again", *words).succeeds()
    assert faults("again") == faults("out")


def test_a_command_with_control_codes_is_shown_as_a_shell_reads_it():
    shown = pasteable(shlex.join(["printf", "%s|", "a\n\t'b'\n", "\udcff\x1b[2J"]))
    assert shown.isprintable()
    assert subprocess.check_output(["bash", "-c", shown]) == b"a\n\t'b'\n|\xff\x1b[2J|"


@pytest.mark.slow
def test_it_can_require_the_job_to_finish(chaos, tmp_path):
    flags = ("-n", 2, "--faults", "kill-all", "--max-faults", 1, "--finish", "--json")
    assert json.loads(chaos(*flags, steps=100).succeeds())["job_state"] == "finished"
    assert json.loads((tmp_path / "100.state").read_text()) == list(range(100))


@pytest.mark.slow
def test_a_program_with_no_rounds_that_names_each_barrier_anew(chaos):
    source = """
        import itertools, time, coordsvc_client
        with coordsvc_client.connect_sync() as client:
            for step in itertools.count():
                time.sleep(0.05)
                client.barrier(f"step {step}")
    """
    assert (
        "PASSED" in chaos("-n", 2, "--faults", "cut", "--max-faults", 1, source=source).succeeds()
    )


@pytest.mark.slow
def test_a_program_that_cannot_come_back_fails_progress(chaos, tmp_path):
    source = looping(first='assert client.incarnation == 1, "no \\x1b[2J restarts"')
    run = chaos("-n", 2, "--faults", "kill", "--max-faults", 1, "--patience", 8, source=source)
    assert run.wait() == 1
    assert re.search(r"FAILED: .* progress\nprogress: task \d got into no round after", run.out)
    assert r"exited with status 1: AssertionError: no \x1b[2J restarts" in run.out
    assert_all_reaped(tmp_path)


def test_a_broken_coordinator_is_caught_from_the_clients_view(chaos, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        textwrap.dedent("""
        import sys
        if "serve" in sys.orig_argv:
            from coordsvc.core.barriers.settling import Barriers
            drop_out = Barriers.drop_out
            def drop_a_bystander_too(self, client, because):
                drop_out(self, client, because)
                if because == "it was lost":
                    drop_out(self, next(iter(self._context.roster.synced.values())), because)
            Barriers.drop_out = drop_a_bystander_too
        """)
    )
    flags = ("-n", 3, "--faults", "kill", "--max-faults", 1, "--heartbeat-timeout", 60)
    run = chaos(*flags, PYTHONPATH=str(tmp_path))
    assert run.wait() == 1
    assert re.search(r"no-early-release: .* without task \d, which had no cause", run.out)


def test_a_job_that_ends_before_any_fault_proves_nothing(chaos):
    run = chaos("-n", 2, "--interval", 1000, steps=2)
    assert run.wait() == 1
    assert "INCONCLUSIVE: no fault fired" in run.out


@pytest.mark.slow
def test_link_faults_prove_nothing_about_a_program_with_no_data_links(chaos):
    run = chaos("-n", 2, "--faults", "cut-link,stall-peers", "--duration", 2)
    assert run.wait() == 1
    assert "INCONCLUSIVE: no fault fired, since the workers opened no data link" in run.out


def test_all_is_spelled_out_in_the_command_that_repeats_the_run(chaos, tmp_path):
    chaos("-n", 2, "--faults", "all", "--interval", 1000, steps=2).wait()
    repeat = json.loads((tmp_path / "out/verdict.json").read_text())["repeat"]
    assert f" --faults {','.join(KINDS + DATA_KINDS)} " in repeat


def test_ctrl_c_leaves_a_history_and_no_process_not_even_a_paused_one(chaos, tmp_path):
    run = chaos("-n", 2, "--faults", "pause", "--heartbeat-timeout", 600, source=looping())
    run.expect("SIGSTOP")
    run.signal(signal.SIGINT)
    assert run.wait() == 130
    assert "INCONCLUSIVE: nothing was broken" in run.out
    assert load(tmp_path / "out/history.jsonl").faults
    assert_all_reaped(tmp_path)


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("import nonesuch", r"No module named 'nonesuch'\n.*status 1 before any fault"),
        ("pass", r"it must join the job with coordsvc_client.connect\(\)"),
        (looping('"127.0.0.1:1"'), "connects to 127.0.0.1:1, which is not the chaos test's"),
        (looping("task_id=0"), "worker 1 connects as task 0"),
    ],
    ids=["crash", "no client", "address", "task id"],
)
@pytest.mark.sampled(2)
def test_a_program_that_cannot_be_tested(chaos, source, said):
    run = chaos("-n", 2, source=source)
    assert run.wait() == 1
    assert re.search(said, run.err), run.err


def test_bad_flags_start_nothing_and_overwrite_nothing(chaos, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/history.jsonl").write_text("precious")
    runs = {
        "'melt' is no kind of fault": chaos("-n", 2, "--faults", "kill,melt"),
        "give -n and a program": chaos(),
        "needs a link between two workers": chaos("-n", 1, "--faults", "cut-peers"),
        "is not empty": chaos("-n", 2),
    }
    for said, run in runs.items():
        assert (run.wait(), said in run.err) == (2, True), run.err
    assert [each.read_text() for each in (tmp_path / "out").iterdir()] == ["precious"]
