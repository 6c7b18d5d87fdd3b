"""Every link in the README and the manual leads somewhere, and every path that they name exists."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
FOLDERS = ("benchmarks", "client", "coordsvc", "docs", "examples", "proto", "tests", ".ci")
FENCED = re.compile(r"^ *```.*?^ *```", re.MULTILINE | re.DOTALL)
INLINE = re.compile(r"`[^`]+`")
PATH = re.compile(rf"(?<![\w./-])(?:{'|'.join(map(re.escape, FOLDERS))})/[\w./*-]*")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return FENCED.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def relative_links(page):
    found = re.findall(r"\]\(([^)\s]+)\)", INLINE.sub("", prose(page)))
    return [each for each in found if not re.match(r"\w+:", each)]


def broken_links(page):
    def resolves(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    return [link for link in relative_links(page) if not resolves(link)]


def missing_paths(page):
    """Of those in code that start at a top-level folder."""
    code = [*FENCED.findall(page.read_text()), *INLINE.findall(prose(page))]
    return [path for each in code for path in PATH.findall(each) if not any(ROOT.glob(path))]


def missing_modules(page):
    """Of those named by the end of their path, such as `jobs/job.py`."""
    names = re.findall(r"`(\w[\w/]*\.(?:py|proto))`", prose(page))
    return [
        name
        for name in names
        if not (ROOT / name).exists() and not any(any((ROOT / at).rglob(name)) for at in FOLDERS)
    ]


@each_page
def test_links_and_anchors_resolve(page):
    assert broken_links(page) == []


@each_page
def test_the_paths_that_it_names_exist(page):
    assert missing_paths(page) == []
    if page.parent.name == "contributing":  # Elsewhere such a name is the reader's own program.
        assert missing_modules(page) == []


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    listed = {index.parent / link for link in relative_links(index)}
    assert listed == set(PAGES) - {index, ROOT / "README.md"}


def test_the_checks_find_what_is_wrong(tmp_path):
    (page := tmp_path / "page.md").write_text(
        "# JAX's `begin_loop`\n"
        "[a](#jaxs-begin_loop) [b](page.md#comment) [c](gone.md) [d](https://example.org)\n"
        "`tests/unit/` `tests/gone.py` `/tmp/tests/other` `support/harness.py` `lost.py`\n"
        "```sh\n# comment\npython examples/gone.py\n```\n"
    )
    assert broken_links(page) == ["page.md#comment", "gone.md"]
    assert missing_paths(page) == ["examples/gone.py", "tests/gone.py"]
    assert missing_modules(page) == ["tests/gone.py", "lost.py"]
