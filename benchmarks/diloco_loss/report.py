"""The results, as a table and as a picture."""

from collections.abc import Mapping
from importlib import import_module
from pathlib import Path

from benchmarks.diloco_loss.jobs import Result
from benchmarks.diloco_loss.plan import (
    ALONE,
    ALONE_BRIEFLY,
    DILOCO,
    INT8,
    KILLS,
    SYNC_EVERY,
    SYNCHRONOUS,
    UNHARMED,
    WORKERS,
    Job,
)
from benchmarks.plot import STYLE

MOST_COST = 0.02
"""Of kills, and of int8, as a share of DiLoCo's loss."""
_LINES = {
    SYNCHRONOUS: ("#e08a00", "-"),
    DILOCO: ("#0b5cad", "-"),
    KILLS: ("#c8447c", "--"),
    INT8: ("#56a8e8", ":"),
    ALONE: ("#159a74", "-"),
    ALONE_BRIEFLY: ("#8a8f98", "-"),
}


def table(results: Mapping[Job, Result]) -> str:
    lines = [
        "| job | workers | steps | tokens | held-out loss | against DiLoCo | target |",
        "|---|---|---|---|---|---|---|",
    ]
    for job, result in results.items():
        cost = result.loss / results[DILOCO].loss - 1
        verdict = f"under {MOST_COST:.0%}: {'met' if cost < MOST_COST else '**MISS**'}"
        cells = (
            *(job.label, job.workers, f"{result.steps:,}", f"{result.tokens:,}"),
            *(f"{result.loss:.4f}", "" if job == DILOCO else f"{cost:+.2%}"),
            verdict if job in (KILLS, INT8) else "",
        )
        lines.append(f"| {' | '.join(map(str, cells))} |")
    kills = results[KILLS]
    at_same_steps = kills.loss / results[UNHARMED].loss - 1
    return "\n".join(lines) + (
        f"\n\nEach worker was killed once and came back. They missed "
        f"{', '.join(map(str, kills.missed_steps))} steps, which include {kills.lost_batches} that "
        "they had run and not yet sent. The tokens leave those out. At the same steps, and so with "
        f"fewer tokens, the kills changed the loss by {at_same_steps:+.2%}."
    )


def draw(results: Mapping[Job, Result], path: Path) -> None:
    with import_module("matplotlib").rc_context(STYLE):
        figure = import_module("matplotlib.figure").Figure((7.5, 4.4), layout="constrained")
        axes = figure.subplots()
        for job, (colour, dashes) in _LINES.items():
            tokens, losses = zip(*results[job].curve, strict=True)
            style = {"color": colour, "linestyle": dashes, "marker": "o", "markevery": [-1]}
            label = f"{losses[-1]:.3f}  {job.label}"
            axes.plot([each / 1e6 for each in tokens], losses, label=label, markersize=4, **style)
        axes.set_title(
            f"Held-out loss: {WORKERS} workers, DiLoCo averaging every {SYNC_EVERY} steps"
        )
        axes.set(xlabel="tokens trained on, in millions", ylabel="nats a byte", xlim=(0, None))
        axes.grid(axis="y")
        axes.legend(
            title="final loss", alignment="left", frameon=True, edgecolor="none", framealpha=1
        )
        figure.savefig(path, dpi=110)
