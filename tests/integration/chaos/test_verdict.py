"""The figures, the spans and the page, on a history whose right answers are known."""

import json
from dataclasses import replace
from html.parser import HTMLParser

import pytest

from coordsvc.chaos.check.checkers import rejoin_at_begin, violations
from coordsvc.chaos.check.verdict import Verdict
from coordsvc.chaos.record.history import (
    ENDED,
    PEER_WAIT,
    Event,
    Fault,
    History,
    Operation,
    RoundView,
)
from coordsvc.chaos.report import timeline
from coordsvc.chaos.report.spans import spans
from tests.integration.chaos.conftest import HOSTILE


def test_the_figures(told):
    report = Verdict.of(told).as_json()
    assert (report["result"], report["faults_fired"]) == ("passed", 1)
    assert (report["steps_committed"], report["steps_lost"], report["step_seconds"]) == (8, 1, 1)
    assert report["goodput"] == pytest.approx(8 / 9.5)
    (kill,) = report["faults"]
    assert (kill["stall_seconds"], kill["rejoin_seconds"]) == (1.5, 3)


def test_a_stall_is_shared_out_between_faults_that_overlap(told):
    told.faults.append(Fault("delay", (0,), 4.5, 5.0, fired=True))
    assert [cost.stall for cost in Verdict.of(told).figures.costs] == [0.5, 1]


def test_a_delay_is_not_blamed_for_the_absence_of_a_task_that_was_out_already(told):
    told.faults.append(Fault("delay", (1,), 6.2, 6.3, fired=True))
    assert Verdict.of(told).figures.costs[1].rejoin is None


def test_a_fault_that_waited_for_its_link_is_charged_from_when_it_struck(told):
    told.faults.insert(0, Fault("cut-link", (0, 1), 4.5, 5.0, fired=True))
    assert [cost.stall for cost in Verdict.of(told).figures.costs] == [1, 0.5]


def test_a_run_passes_only_if_a_fault_fired_and_progress_was_judged(told):
    assert Verdict.of(replace(told, calm_since=None)).result == "inconclusive"
    told.faults[0].fired = False
    assert Verdict.of(told).headline.startswith("INCONCLUSIVE: no fault fired")


@pytest.mark.parametrize(
    ("reason", "time", "said"),
    [
        ("failed", 9.2, "after a preemption signal, task 1 failed: no disk"),
        ("done", 9.2, "after a preemption signal, task 1 left as done"),
        ("preempted", 9.2, None),
        ("done", 9.4, None),
    ],
)
def test_a_worker_that_takes_a_preemption_badly_is_pointed_out(told, reason, time, said):
    told.faults.append(Fault("preempt-all", (0, 1), 9.1, 9.3, fired=True))
    told.operations.append(Operation(1, 2, "leave", time, time, "ok", reason, "no disk"))
    warnings = Verdict.of(told).as_json()["warnings"]
    assert [each.startswith(said) for each in warnings] == ([True] if said else [])


def test_what_progress_requires(told):
    def found(**changes):
        return violations(replace(told, **changes))["progress"]

    assert found(must_finish=True) == ["the job did not come to its end"]
    assert found(job_state="failed", job_reason="why") == ["the job failed: why"]
    assert found(num_tasks=3) == ["task 2 got into no round after the faults stopped"]
    assert "task 0 did not get past step 8 after the faults stopped" in found(calm_since=9)
    stuck = Operation(0, 1, "side", 1.0, name="upload")
    assert found(operations=[*told.operations, stuck]) == [f"{stuck} never ended"]


def test_a_cause_excuses_only_the_absence_that_is_near_it(told):
    """Task 1 is then left out for no reason, though it has had one at another time."""
    told.operations = [each for each in told.operations if each.kind not in ("exit", "connect")]
    told.operations += [Operation(1, 1, "disconnect", time, time) for time in (1.5, 9.0)]
    told.calm_since = None
    assert "without task 1, which had no cause" in violations(told)["no-early-release"][0]
    told.operations.append(Operation(1, 1, "disconnect", 5.0, 5.0))
    assert violations(told) == {}


def test_a_program_may_count_its_steps_in_tens_but_a_fault_may_not_add_a_leap(told):
    def renumber(step_of):
        for each in told.operations:
            each.round = each.round and replace(each.round, step=step_of(each.round))

    renumber(lambda view: view.step * 10)
    assert violations(told) == {}
    renumber(lambda view: view.step + 20 * (view.number >= 5))
    assert list(violations(told)) == ["one-history"]


def test_a_leak_is_told_from_a_burst():
    assert violations(History(memory=[100] * 12 + [100, 100, 100, 300])) == {}
    assert "bounded" in violations(History(memory=list(range(100, 260, 10))))


def test_the_spans_of_the_victim_and_the_survivor(told):
    rows = spans(told, 9.5)
    seen = [(each.start, each.end, each.state) for each in rows[1] if 3 <= each.start < 7]
    assert seen == [
        (3, 3.5, "computing"),
        (3.5, 6, "dead"),
        (6, 6.5, "unsynced"),
        (6.5, 7.5, "computing"),
    ]
    assert [(each.start, each.end) for each in rows[0] if each.state != "computing"] == [(4, 4.5)]


def add_peer_wait(history, task, incarnation, what, start, end=None):
    wait = Operation(task, incarnation, "other", start, name=PEER_WAIT + what)
    history.operations.append(wait if end is None else replace(wait, end=end, outcome=ENDED))


def test_a_join_in_the_background_is_taken_out_of_the_time_unsynced(told):
    add_peer_wait(told, 1, 2, "join: copying", 6, 6.125)
    add_peer_wait(told, 1, 2, "join: catching up, 3 steps behind", 6.125, 6.25)
    row = [each for each in spans(told, 9.5)[1] if 6 <= each.start < 6.5]
    assert [(each.start, each.state, each.detail) for each in row[:2]] == [
        (6, "joining", "copying"),
        (6.125, "joining", "catching up, 3 steps behind"),
    ]
    assert {each.state for each in row[2:]} == {"unsynced"}


def test_waits_for_peers_are_taken_out_of_the_computing(told):
    before = Verdict.of(told).as_json()
    add_peer_wait(told, 0, 1, "sum", 3.2, 3.6)
    add_peer_wait(told, 0, 1, "sum", 3.4, 4.2)  # From another thread, and on into a barrier.
    add_peer_wait(told, 1, 1, "sum", 3.25)  # It dies there.
    add_peer_wait(told, 1, 2, "copy", 6.5, 6.75)
    rows = spans(told, 9.5)
    assert [(each.start, each.end, each.state) for each in rows[0] if 3 <= each.start < 5] == [
        (3, 3.2, "computing"),
        (3.2, 3.6, "waiting"),
        (3.6, 4, "waiting"),
        (4, 4.5, "waiting"),
        (4.5, 5.5, "computing"),
    ]
    assert [(each.start, each.end, each.detail) for each in rows[1] if each.state == "waiting"] == [
        (3.25, 3.5, "for its peers, in a sum"),
        (6.5, 6.75, "for its peers, in a copy"),
    ]
    assert Verdict.of(told).as_json() == before


class Page(HTMLParser):
    def __init__(self, history, path):
        super().__init__()
        self.tags, self.scripts = [], []
        verdict = Verdict.of(history)
        timeline.write_timeline(path, history, verdict.figures, HOSTILE, verdict.findings())
        self.source = path.read_text()
        self.feed(self.source)
        self.data = json.loads(self.scripts[0])

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        assert not {"src", "href"} & dict(attributes).keys()

    def handle_data(self, data):
        if self.tags[-1] == "script" and data.strip():
            self.scripts.append(data)


def test_users_text_stays_text_in_the_page(told, tmp_path):
    told.title = told.faults[0].detail = HOSTILE
    told.events.append(Event(1.0, "crashed", HOSTILE, 1))
    page = Page(told, tmp_path / "page.html")
    assert len(page.scripts) == 2
    assert "img" not in page.tags
    assert "\x1b" not in page.source
    assert r"at </script><img src=x onerror=alert(1)>\x1b[2J\n" in page.data["texts"]


def test_a_long_run_is_thinned_without_losing_time_or_a_death(told, tmp_path, monkeypatch):
    def totals(page):
        found = {}
        for row in page.data["rows"]:
            for start, end, state, *_ in row["spans"]:
                found[row["task"], state] = found.get((row["task"], state), 0) + end - start
        return found, sum(len(row["spans"]) for row in page.data["rows"])

    add_peer_wait(told, 0, 1, "sum", 1.25, 1.5)
    times, count = totals(Page(told, tmp_path / "whole.html"))
    monkeypatch.setattr(timeline, "_MOST_SPANS", 8)
    thin_times, thin_count = totals(Page(told, tmp_path / "thin.html"))
    assert {key: time for key, time in thin_times.items() if time} == times
    assert thin_count < count


@pytest.mark.parametrize("asked_for_the_next", [False, True])
def test_a_drop_out_may_be_from_a_round_that_the_task_never_heard_of(asked_for_the_next):
    first = RoundView(1, 0, (0, 1), (0, 1), (), (0,), (), None, {})
    second = RoundView(2, 1, (0, 1), (), (), (0, 1), (), None, {})
    calls = [
        Operation(0, 1, "begin_loop", 0, 0, "ok", round=first),
        Operation(1, 1, "begin_loop", 1, 1, "ok", round=second),
        *[Operation(0, 1, "begin_loop", 1, 2, "PREEMPTED")] * asked_for_the_next,
        Operation(0, 1, "drop_out", 3, 3, "ok"),
    ]
    assert bool(list(rejoin_at_begin(History(operations=calls)))) != asked_for_the_next
