"""The manual's programs, as they are printed."""

import json
import re
import sys

import pytest

from tests.integration.training.team import ZERO, count_shards, counted
from tests.support.harness import ROOT


def programs(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


@pytest.mark.slow
def test_the_loop_before_and_after(tmp_path, monkeypatch, python, cli):
    monkeypatch.chdir(tmp_path)
    for name, source in zip(
        ("model", "single", "train"), programs("start/training.md"), strict=True
    ):
        (tmp_path / f"{name}.py").write_text(source)
    output = python("single.py").succeeds()
    output += cli("run", "-n", 2, "--", sys.executable, "train.py").succeeds()
    results = [[*map(float, each.split())] for each in re.findall(r"\[([-\d. ]+)\]", output)]
    assert results == [pytest.approx([2, -3, 0.5], abs=0.01)] * 3


async def test_uploading_with_fsspec(tmp_path, monkeypatch, team):
    source = programs("guides/checkpoints.md")[1].replace("gs://my-bucket", f"file://{tmp_path}")
    assert "gs:" not in source

    def on_a_new_machine(name):
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        exec(source, names := {})
        return names["checkpoints"]

    for steps in range(1, 5):
        await team(1).run(ZERO, count_shards, steps, checkpoints=on_a_new_machine(str(steps)))
    assert on_a_new_machine("reader").restore(ZERO) == (counted(4), 4)
    uploads = sorted(tmp_path.glob("run-7/*/copy-*/manifest.json"))
    assert [json.loads(each.read_text())["contents"]["step"] for each in uploads] == [2, 3, 4]


@pytest.mark.slow
def test_the_readme_s_first_program(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(programs("../README.md")[0])
    output = cli("run", "-n", 2, "--", sys.executable, "train.py").succeeds()
    results = [[*map(float, each.split())] for each in re.findall(r"\[([-\d. ]+)\]", output)]
    assert results == [pytest.approx([2, -3, 0.5], abs=0.01)] * 2


@pytest.mark.slow
def test_the_program_with_diloco(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(programs("guides/diloco.md")[0])
    output = cli("run", "-n", 2, "--", sys.executable, "train.py").succeeds()
    results = [[*map(float, each.split())] for each in re.findall(r"\[([-\d. ]+)\]", output)]
    assert results == [pytest.approx([2, -3, 0.5], abs=0.05)] * 2


@pytest.mark.slow
def test_the_program_with_parameter_servers(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(programs("guides/parameter-servers.md")[0])
    output = cli("run", "-n", 5, "--servers", 2, "--", sys.executable, "train.py").succeeds()
    losses = {int(step): float(loss) for step, loss in re.findall(r"(\d00) (\S+)\n", output)}
    assert list(losses) == [200, 400, 600]
    assert losses[600] < 0.1  # Guessing the mean gives 2.
