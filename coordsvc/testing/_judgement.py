"""The end of a test that had a cluster."""

from collections.abc import Callable
from pathlib import Path

from coordsvc.chaos.check.verdict import Verdict
from coordsvc.chaos.record import history_file
from coordsvc.chaos.record.history import History
from coordsvc.chaos.report.timeline import write_timeline
from coordsvc.testing._testbed import Testbed
from coordsvc.text import printable


def judge(testbed: Testbed, test_failed: bool, make_directory: Callable[[], Path]) -> str | None:
    """Reaps every process, and says what was broken, if anything was."""
    crash = testbed.rig.coordinator.crash
    testbed.close()
    verdict = Verdict.of(testbed.rig.history)
    problem = crash or (None if test_failed else _idle_fault(verdict.history))
    if not (verdict.violations or problem or test_failed):
        return None
    headline = verdict.headline if verdict.violations else problem or "The test failed"
    directory = make_directory()
    history_file.save(verdict.history, directory / "history.jsonl")
    timeline = directory / "timeline.html"
    write_timeline(timeline, verdict.history, verdict.figures, headline, verdict.findings())
    if verdict.violations or problem:
        return "\n".join(map(printable, [headline, *verdict.findings(), f"timeline: {timeline}"]))
    print(f"timeline: {timeline}")
    return None


def _idle_fault(history: History) -> str | None:
    """A fault that did not fire must not let its test pass."""
    for fault in history.faults:
        if not fault.fired:
            return (
                f"The fault {fault} met no traffic; cut links that train uses, such as those "
                "between consecutive members, and let the job run before they are healed"
            )
    return None
