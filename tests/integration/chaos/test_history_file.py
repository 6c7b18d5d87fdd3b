"""`coordsvc chaos` saved each format-N.jsonl. They must never change, and always open."""

import json
from pathlib import Path

import pytest

from coordsvc.chaos.check.verdict import Verdict
from coordsvc.chaos.record.history_file import load, save
from coordsvc_proto.checks import Invalid

SAVED = Path(__file__).with_name("format-1.jsonl")


def test_it_comes_back_as_it_was(told, tmp_path):
    save(told, tmp_path / "history")
    assert load(tmp_path / "history") == told


@pytest.mark.parametrize(
    ("version", "figures"), [(1, ("passed", 4, 3)), (2, ("passed", 1, 19)), (3, ("passed", 3, 9))]
)
def test_each_version_opens_whole_and_is_saved_as_that_version(tmp_path, version, figures):
    history = load(saved := SAVED.with_name(f"format-{version}.jsonl"))
    report = Verdict.of(history).as_json()
    assert (report["result"], report["faults_fired"], report["steps_committed"]) == figures
    save(history, tmp_path / "again")
    (_, *before), (header, *after) = (
        map(json.loads, path.read_text().splitlines()) for path in (saved, tmp_path / "again")
    )
    assert (header["version"], after) == (version, before)
    assert load(tmp_path / "again").group_size == (2 if version == 3 else 1)


def test_an_editor_s_line_ends_and_mark_do_no_harm(tmp_path):
    (path := tmp_path / "h").write_bytes(
        b"\xef\xbb\xbf" + SAVED.read_bytes().replace(b"\n", b"\r\n\r\n")
    )
    assert load(path) == load(SAVED)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda text: "", "is no history"),
        (lambda text: '{"result": "passed"}', "is no history"),
        (lambda text: text.replace('"version": 1', '"version": 4'), "version 4 .* upgrade"),
        (lambda text: text.replace('"num_tasks"', '"group_size": 0, "num_tasks"'), "no history"),
        (lambda text: text[: text.rindex("\n", 0, -1)], r"has \d+ of its \d+ records"),
        (lambda text: text[:-10], r"line \d+ of .* is damaged"),
        (lambda text: text.replace('"task":0', '"task":"0"', 1), "is damaged"),
        (lambda text: text.replace('"kind":"connect"', '"kind":"?"', 1), "line 2 of"),
    ],
)
def test_a_bad_file_is_refused_with_the_reason(tmp_path, change, said):
    (path := tmp_path / "history").write_text(change(SAVED.read_text()))
    with pytest.raises(Invalid, match=said):
        load(path)
