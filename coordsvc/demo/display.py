"""Shows the demo's progress: on a terminal, as a panel that stays below the scrolling story."""

import io
import os
import shutil
import sys
import threading

from coordsvc import demo
from coordsvc.launch import write_whole
from coordsvc_client import JobStatus, TaskStatus

_BAR_WIDTH = 30
_STEPS_A_LINE = 50
_RED, _GREEN, _YELLOW = 31, 32, 33


class Display(io.TextIOBase):
    """All output must pass through it. As a text stream it stands for stderr."""

    def __init__(self) -> None:
        self._live = sys.stdout.isatty() and os.environ.get("TERM", "dumb") != "dumb"
        self._panel: list[str] = []
        self._lines_shown = 0
        self._lock = threading.Lock()

    def say(self, text: str) -> None:
        self.write_lines(1, f"[demo] {text}\n".encode())

    def write(self, text: str) -> int:
        self.write_lines(2, text.encode())
        return len(text)

    def write_lines(self, target: int, lines: bytes) -> None:
        with self._lock:
            self._redraw(self._panel, target, lines)

    def show(self, job: JobStatus | None, running: set[int]) -> None:
        """`running` are the workers that have a process. None takes the panel away."""
        if self._live:
            rows = [] if job is None else ["", _progress(job), *_workers(job, running)]
            with self._lock:
                self._redraw(rows)
        elif job is not None and (job.step or 0) // _STEPS_A_LINE > self._lines_shown:
            self._lines_shown = (job.step or 0) // _STEPS_A_LINE
            self.say(f"{_progress(job)}  {job.synced} workers")

    def _redraw(self, panel: list[str], target: int = 1, lines: bytes = b"") -> None:
        erase = f"\r\x1b[{len(self._panel)}A\x1b[J" if self._panel else ""
        self._panel = panel[: shutil.get_terminal_size().lines - 1]
        # With wrapping off, each row takes one line however narrow the terminal is.
        draw = "".join(f"\x1b[?7l{row}\x1b[?7h\n" for row in self._panel)
        if lines:
            write_whole(1, erase.encode())
            write_whole(target, lines)
            erase = ""
        write_whole(1, (erase + draw).encode())


def _progress(job: JobStatus) -> str:
    step = job.step or 0
    bar = "#" * (_BAR_WIDTH * step // demo.STEPS)
    losses = [each.metrics["loss"] for each in job.tasks.values() if _is_training(each)]
    loss = f"  loss {losses[0]:.3f}" if losses else ""
    return f"step {step}/{demo.STEPS} [{bar:.<{_BAR_WIDTH}}]{loss}"


def _workers(job: JobStatus, running: set[int]) -> list[str]:
    rows = []
    for task_id in range(demo.WORKERS):
        task, shards = job.tasks.get(task_id), ""
        if task is None:
            colour, doing = _YELLOW, "starting"
        elif task.state in ("lost", "failed"):
            colour, doing = (_YELLOW, "restarting") if task_id in running else (_RED, "dead")
        elif _is_training(task):
            colour, doing = _GREEN, "training"
            shards = f"shards {task.metrics['from']:.0f}-{task.metrics['to'] - 1:.0f}"
        else:
            colour, doing = (_GREEN, "done") if task.state == "done" else (_YELLOW, "joining")
        life = f"incarnation {task.incarnation}" if task else ""
        row = f"  worker {task_id}  {doing:<11} {shards:<12} {life}"
        rows.append(row if os.environ.get("NO_COLOR") else f"\x1b[{colour}m{row}\x1b[0m")
    return rows


def _is_training(task: TaskStatus) -> bool:
    return task.state == "synced" and "loss" in task.metrics
