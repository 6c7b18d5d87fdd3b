"""The main rows of the table, as a picture."""

from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from benchmarks import systems
from benchmarks.results import Row, Unit
from benchmarks.sections import barrier, goodput, growth, shared, stall, step_round
from benchmarks.table import show

_BLUE, _SKY, _GREY = "#0b5cad", "#56a8e8", "#8a8f98"
_COLOURS = {
    systems.BLOCKING.label: _SKY,
    systems.JAX.label: "#e08a00",
    systems.LIGHTHOUSE.label: "#c8447c",
    systems.TORCHFT.label: "#7a4fb5",
    systems.TCP_STORE.label: "#159a74",
}
STYLE = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "axes.axisbelow": True,
    "grid.color": "#e6e8eb",
    "legend.frameon": False,
    "font.size": 9,
    "figure.constrained_layout.h_pad": 0.12,
    "figure.constrained_layout.w_pad": 0.15,
}


def draw(rows: Sequence[Row], caption: str, path: Path) -> None:
    """Writes no file if none of the rows belongs in the picture."""
    panels = [
        (panel, chosen)
        for panel, what in _PANELS
        if (chosen := [row for row in rows if row.what in what and row.samples])
    ]
    if not panels:
        return
    with import_module("matplotlib").rc_context(STYLE):
        columns, lines = min(len(panels), 2), (len(panels) + 1) // 2
        size = (7 * columns, 4.4 * lines + 0.5)
        figure = import_module("matplotlib.figure").Figure(size, layout="constrained")
        # Each has a subfigure, so that one's long labels do not squeeze its neighbours.
        cells = figure.subfigures(lines, columns, squeeze=False).flat
        for cell, (panel, chosen) in zip(cells, panels, strict=False):
            panel(cell.subplots(), chosen)
        figure.supxlabel(caption, fontsize=8, color=_GREY, wrap=True)
        figure.savefig(path, dpi=130)


def _round_times(axes: Any, rows: list[Row]) -> None:
    axes.set_title("A step's round, one connection a task")
    _curves(axes, rows, lambda row: row.median)


def _barrier_times(axes: Any, rows: list[Row]) -> None:
    axes.set_title("One barrier, one connection a task")
    _curves(axes, rows, lambda row: row.median)


def _arrival_costs(axes: Any, rows: list[Row]) -> None:
    axes.set_title("Coordinator CPU an arrival, one connection a task")
    _curves(axes, rows, _cpu)


def _stalls(axes: Any, rows: list[Row]) -> None:
    axes.set_title("Survivors' stall after SIGKILL")
    axes.set_xscale("log")
    _bars(axes, sorted(rows, key=lambda row: row.median or 0), lambda row: row.median, "seconds")


def _step_rates(axes: Any, rows: list[Row]) -> None:
    axes.set_title("Goodput: the share of the fault-free step rate")
    _bars(axes, rows, lambda row: row.checks[0].value, "share")


def _shared_costs(axes: Any, rows: list[Row]) -> None:
    most = max(row.tasks or 0 for row in rows)
    axes.set_title(f"Coordinator CPU an arrival, {most:,} tasks")
    _bars(axes, [row for row in rows if row.tasks == most], _cpu, "seconds")


def _growth(axes: Any, rows: list[Row]) -> None:
    axes.set_title("Coordinator CPU an arrival as a job grows (driver)")
    for name, colour in zip(growth.WORKLOADS.values(), (_BLUE, _SKY), strict=True):
        _curve(axes, [row for row in rows if row.what.endswith(name)], _cpu, name, color=colour)
    axes.set_ylim(0, 1.4 * max(_cpu(row) or 0 for row in rows))
    _finish_curves(axes, rows)


def _curves(axes: Any, rows: list[Row], value: Callable[[Row], float | None]) -> None:
    axes.set_yscale("log")
    for system in (*systems.WITH_CLIENTS, systems.TORCHFT):
        style: dict[str, object] = {"color": _colour(system.label), "lw": 1.3 + system.is_ours}
        if system.module == "floor":
            style |= {"linestyle": "--" if system.is_async else ":", "markersize": 0}
        own = [row for row in rows if row.system == system.label]
        _curve(axes, own, value, system.label, **style)
    lowest, highest = axes.get_ylim()
    axes.set_ylim(lowest, highest * 3)  # Room for the legend.
    _finish_curves(axes, rows)


def _curve(
    axes: Any, rows: list[Row], value: Callable[[Row], float | None], label: str, **style: object
) -> None:
    if points := sorted((row.tasks, value(row)) for row in rows):
        axes.plot(*zip(*points, strict=True), marker="o", label=label, **style)


def _finish_curves(axes: Any, rows: list[Row]) -> None:
    sizes = sorted({row.tasks or 0 for row in rows})
    axes.set_xscale("log")
    axes.set_xticks(sizes, [f"{each:,}" for each in sizes])
    axes.minorticks_off()
    axes.set_xlabel("tasks")
    axes.yaxis.set_major_formatter(lambda value, _: show(value, "seconds", round_number=True))
    axes.grid(axis="y")
    axes.legend(fontsize=8, loc="upper left")


def _bars(axes: Any, rows: list[Row], value: Callable[[Row], float | None], unit: Unit) -> None:
    values = [value(row) for row in rows]
    labels = [f"{row.system}\n{row.layout}" for row in rows]
    bars = axes.barh(labels, values, height=0.6, color=[_colour(row.system) for row in rows])
    axes.bar_label(bars, [show(each, unit) for each in values], padding=4)
    axes.tick_params(axis="y", labelsize=8, length=0)
    axes.invert_yaxis()
    axes.margins(x=0.25)
    axes.xaxis.set_major_formatter(lambda value, _: show(value, unit, round_number=True))
    axes.locator_params(axis="x", **{"numticks" if axes.get_xscale() == "log" else "nbins": 5})
    axes.minorticks_off()
    axes.grid(axis="x")


def _colour(label: str) -> str:
    label = systems.TORCHFT.label if label.partition(",")[0] == "torchft" else label
    return _COLOURS.get(label, _BLUE if label.startswith("coordsvc") else _GREY)


def _cpu(row: Row) -> float | None:
    return row.cost("coordinator_cpu")


_PANELS: list[tuple[Callable[[Any, list[Row]], None], list[str]]] = [
    (_stalls, [stall.KILL]),
    (_step_rates, [goodput.WHAT]),
    (_round_times, [step_round.WHAT]),
    (_barrier_times, [barrier.WHAT]),
    (_arrival_costs, [barrier.WHAT]),
    (_shared_costs, [shared.WHAT]),
    (_growth, [f"{growth.WHAT}, {name}" for name in growth.WORKLOADS.values()]),
]
