"""A history as one HTML file that needs nothing else. Its script sets users' text only as text."""

import base64
import hashlib
import json
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any, get_args

from coordsvc.chaos.record.history import History
from coordsvc.chaos.report.figures import Figures
from coordsvc.chaos.report.shell import pasteable
from coordsvc.chaos.report.spans import State, spans, thinned
from coordsvc.markup import Markup, table, tag
from coordsvc.text import printable
from coordsvc_proto.taskset import TaskSet

_MOST_SPANS = 400_000
_MOST_ROWS = 2000
_STATES = get_args(State)


def write_timeline(
    path: Path, history: History, figures: Figures, headline: str, findings: Sequence[str] = ()
) -> None:
    script, style = (files(__package__).joinpath(f"timeline.{end}").read_text() for end in _ENDS)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    # With no < in it, no text can end the element.
    data = json.dumps(_data(history), separators=(",", ":")).replace("<", "\\u003c")
    legend = [tag("span", tag("i", class_=name), name) for name in (*_STATES, "fault")]
    page = tag(
        "html",
        tag(
            "head",
            Markup('<meta charset="utf-8"><meta name="viewport" content="width=device-width">'),
            Markup(f'<meta http-equiv="Content-Security-Policy" content="{policy}">'),
            tag("title", f"coordsvc: {headline}"),
            tag("style", Markup(style)),
        ),
        tag(
            "body",
            tag("h1", headline),
            tag("p", tag("code", pasteable(history.title))),
            tag("ul", *(tag("li", each) for each in findings)),
            tag(
                "figure",
                tag("div", *legend, class_="legend"),
                tag("canvas", "The timeline needs JavaScript.", tabindex="0"),
            ),
            tag("p", _HINT, class_="hint"),
            tag("div", id="details", role="tooltip"),
            _fault_table(figures),
            tag("script", Markup(data), id="data", type="application/json"),
            tag("script", Markup(script)),
        ),
        lang="en",
    )
    path.write_text(f"<!doctype html>{page}\n", encoding="utf-8")


_ENDS = ("js", "css")
_HINT = (
    "Point at anything for details. Zoom with the wheel or + and -, move by dragging or with the "
    "arrow keys, and double-click to see it all. Click a fault below to go to it."
)


def _data(history: History) -> dict[str, Any]:
    end = history.stopped_at or max((each.end or 0 for each in history.operations), default=1.0)
    rows = spans(history, end)
    if sum(map(len, rows.values())) > _MOST_SPANS:
        width = end * 2 * len(rows) / _MOST_SPANS
        rows = {task: list(thinned(row, width)) for task, row in rows.items()}
    texts: dict[str, int] = {}

    def text(value: str) -> int:
        return texts.setdefault(printable(value), len(texts))

    def note(name: str, ids: Sequence[int]) -> str:
        return f"; {TaskSet.of(ids)} {name}" if ids else ""

    return {
        "end": _ms(end),
        "states": _STATES,
        "groupSize": history.group_size,
        "rows": [
            {
                "task": task,
                "spans": [
                    (
                        *(_ms(each.start), _ms(each.end), _STATES.index(each.state)),
                        *(text(each.detail), each.incarnation, each.round),
                    )
                    for each in row
                ],
            }
            for task, row in rows.items()
        ],
        "rounds": [
            (
                *(_ms(time), view.number, str(view.step), bool(view.joined or view.departed)),
                text(
                    str(TaskSet.of(view.members))
                    + note("joined", view.joined)
                    + note("had dropped out", view.departed)
                    + note("preempted", view.preempted)
                    + (f"; rolled back from step {back}" if (back := view.rolled_back_from) else "")
                ),
            )
            for time, view in history.round_starts()
        ],
        "faults": [
            (_ms(fault.start), _ms(fault.end or end), fault.kind, fault.tasks, text(str(fault)))
            for fault in history.fired_faults()
        ],
        "events": sorted((_ms(each.time), text(each.message)) for each in history.events),
        "texts": list(texts),
    }


def _fault_table(figures: Figures) -> Markup | None:
    fired = [cost for cost in figures.costs if cost.fault.fired]
    fired = sorted(fired, key=lambda cost: cost.fault.start)[:_MOST_ROWS]
    rows = (
        (f"{cost.fault.start:.1f} s", cost.fault, _seconds(cost.stall), _seconds(cost.rejoin))
        for cost in fired
    )
    return table(("at", "fault", "stall", "time to rejoin"), rows) if fired else None


def _seconds(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f} s"


def _ms(seconds: float) -> float:
    return round(seconds * 1000, 2)
