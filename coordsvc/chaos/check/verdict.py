"""The judgement of a history, as JSON and as a few lines of text."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median
from typing import Any

from coordsvc.chaos.check.checkers import checkers_for, violations
from coordsvc.chaos.record.history import NO_DATA_LINKS, History
from coordsvc.chaos.report.figures import Cost, Figures, figures

_SHOWN = 3


@dataclass(frozen=True)
class Verdict:
    history: History
    violations: dict[str, list[str]]
    figures: Figures

    @staticmethod
    def of(history: History) -> "Verdict":
        return Verdict(history, violations(history), figures(history))

    @property
    def result(self) -> str:
        if self.violations:
            return "failed"
        return "inconclusive" if self._doubt else "passed"

    @property
    def headline(self) -> str:
        if self.violations:
            return f"FAILED: the run broke {', '.join(self.violations)}"
        if self._doubt:
            return f"INCONCLUSIVE: {self._doubt}"
        return f"PASSED: all {len(checkers_for(self.history))} guarantees held"

    @property
    def warnings(self) -> list[str]:
        """Signs of a bug in the program, which break no guarantee."""
        crashes = (each.message for each in self.history.events if each.event == "crashed")
        found = [f"with no signal sent to it, {each}" for each in crashes]
        found += _bad_farewells(self.history)
        found += [each.message for each in self.history.events if each.event == "lingered"]
        return [
            text if count == 1 else f"{text} ({count} times)"
            for text, count in Counter(found).items()
        ]

    def as_json(self) -> dict[str, Any]:
        found = self.figures
        return {
            "result": self.result,
            "violations": self.violations,
            "job_state": self.history.job_state,
            "faults_fired": self._fired,
            "steps_committed": found.committed,
            "steps_lost": found.lost,
            "step_seconds": _rounded(found.usual_step),
            "goodput": _rounded(found.goodput),
            "warnings": self.warnings,
            "faults": [
                {
                    "kind": cost.fault.kind,
                    "tasks": cost.fault.tasks,
                    "at_seconds": _rounded(cost.fault.start),
                    "fired": cost.fault.fired,
                    "detail": cost.fault.detail,
                    "stall_seconds": _rounded(cost.stall),
                    "rejoin_seconds": _rounded(cost.rejoin),
                }
                for cost in found.costs
            ],
            "repeat": self.history.title,
        }

    def findings(self) -> list[str]:
        """Sentences, which hold users' text."""
        found, lines = self.figures, []
        for name, sentences in self.violations.items():
            lines += [f"{name}: {each}" for each in _some(sentences)]
        skipped = len(self.history.faults) - self._fired
        lines.append(f"faults: {self._fired} fired" + (f", {skipped} skipped" if skipped else ""))
        lines.append(f"steps: {found.committed} committed, {found.lost} lost")
        if found.goodput is not None and found.usual_step is not None:
            pace = f"{found.usual_step * 1000:.1f} ms a step"
            lines.append(f"goodput: {found.goodput:.0%} of the undisturbed pace, {pace}")
        if self.history.has_parameter_servers:
            lines.append(
                "under train_ps these steps are whole rounds, and exactly-once is not judged"
            )
        if self.history.has_windows:
            lines.append("under train_diloco these steps are whole windows")
        return lines + [f"warning: {each}" for each in _some(self.warnings)]

    def table(self) -> list[list[str]]:
        """A header, and a row for each kind of fault that fired."""
        by_kind: defaultdict[str, list[Cost]] = defaultdict(list)
        for cost in self.figures.costs:
            if cost.fault.fired:
                by_kind[cost.fault.kind].append(cost)
        rows = [["FAULT", "FIRED", "MEDIAN STALL", "WORST", "MEDIAN REJOIN", "WORST"]]
        for kind, costs in sorted(by_kind.items()):
            stalls, rejoins = [cost.stall for cost in costs], [cost.rejoin for cost in costs]
            rows.append([kind, str(len(costs)), *_spread(stalls), *_spread(rejoins)])
        return rows

    @property
    def _fired(self) -> int:
        return sum(fault.fired for fault in self.history.faults)

    @property
    def _doubt(self) -> str | None:
        if {fault.detail for fault in self.history.faults} == {NO_DATA_LINKS}:
            cause = f"{NO_DATA_LINKS}; only train, train_ps and train_diloco do"
            return f"no fault fired, since {cause}, so give other --faults"
        if not self._fired:
            return "no fault fired; give the job more steps, or shorten --interval"
        if self.history.calm_since is None:
            return "nothing was broken, but the run was stopped before progress could be judged"
        return None


def _bad_farewells(history: History) -> Iterator[str]:
    notices = [fault for fault in history.faults if fault.kind.startswith("preempt")]
    for each in history.operations:
        if each.kind == "leave" and any(
            each.task in fault.tasks and fault.start <= each.start <= (fault.end or math.inf)
            for fault in notices
        ):
            if each.name == "failed":
                yield f"after a preemption signal, task {each.task} failed: {each.error}"
            elif each.left_as_done:
                yield (
                    f"after a preemption signal, task {each.task} left as done, and so was not "
                    "restarted; if it had steps left, give connect a preemption_signal"
                )


def _some(sentences: list[str]) -> list[str]:
    more = len(sentences) - _SHOWN
    return sentences if more <= 1 else [*sentences[:_SHOWN], f"and {more} more"]


def _spread(values: list[float | None]) -> list[str]:
    known = [each for each in values if each is not None]
    return [f"{median(known):.2f} s", f"{max(known):.2f} s"] if known else ["-", "-"]


def _rounded(value: float | None) -> float | None:
    return None if value is None else round(value, 6)
