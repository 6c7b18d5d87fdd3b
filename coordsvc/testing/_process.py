"""A worker's process, as a test sees it."""

import re

from coordsvc.chaos.clock import until
from coordsvc.chaos.inject.worker import Worker
from coordsvc.launch.process import describe_exit
from coordsvc.testing._testbed import Testbed

__tracebackhide__ = True  # pytest then shows the test's own line.
_LINES_SHOWN = 20


class Process:
    """One run of a task's program. A restart makes another."""

    def __init__(self, testbed: Testbed, worker: Worker) -> None:
        self._testbed = testbed
        self._worker = worker

    @property
    def pid(self) -> int:
        return self._worker.pid

    @property
    def returncode(self) -> int | None:
        """As in `subprocess`: None while it runs, and minus the signal that killed it."""
        return self._worker.returncode

    @property
    def output(self) -> str:
        """The whole lines that it has written to stdout and stderr."""
        return self._worker.output

    async def wait(self) -> int:
        """Its exit status. Whatever that is, it is then the test's to judge."""
        self._worker.may_fail = True
        if not await until(lambda: self.returncode is not None, self._testbed.patience):
            raise AssertionError(f"gave up waiting for an exit; {describe(self._worker)}")
        assert self.returncode is not None
        return self.returncode

    async def expect(self, pattern: str) -> re.Match[str]:
        """Waits until this regular expression is found in its output."""
        regex = re.compile(pattern, re.MULTILINE)
        await until(
            lambda: self.returncode is not None or regex.search(self.output), self._testbed.patience
        )
        if (found := regex.search(self.output)) is None:
            raise AssertionError(f"found no {pattern!r}; {describe(self._worker)}")
        return found

    def __repr__(self) -> str:
        return f"<process {self.pid} of task {self._worker.task}>"


def describe(worker: Worker) -> str:
    state = "is running" if worker.returncode is None else describe_exit(worker.returncode)
    lines = worker.output.strip().splitlines()[-_LINES_SHOWN:]
    last_words = "".join(f"\n    {line}" for line in lines)
    return f"task {worker.task} {state}" + (f", and its output ends:{last_words}" if lines else "")
