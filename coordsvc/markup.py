"""Builds HTML in which every string is text, unless it was made here."""

import html
from collections.abc import Iterable

from coordsvc.text import printable


class Markup(str):
    """Safe to put in a page as it is."""


def tag(name: str, *children: object, **attributes: object) -> Markup:
    """A child that is None is left out. `class_` gives the attribute class."""
    listed = "".join(
        f' {key.rstrip("_")}="{_escape(value)}"' for key, value in attributes.items() if value
    )
    inside = "".join(
        each if isinstance(each, Markup) else _escape(each) for each in children if each is not None
    )
    return Markup(f"<{name}{listed}>{inside}</{name}>")


def table(header: Iterable[object], rows: Iterable[Iterable[object]]) -> Markup:
    head = tag("tr", *(tag("th", each) for each in header))
    body = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    return tag("div", tag("table", tag("thead", head), tag("tbody", *body)), class_="scroll")


def _escape(value: object) -> str:
    return html.escape(printable(str(value)))
