"""One run of one worker, as its launcher sees it: how it is stopped, and how it ended."""

import asyncio
import math
import secrets
import signal
import time
from itertools import pairwise

from coordsvc.launch.output import Write
from coordsvc.launch.process import NOTICES
from coordsvc.launch.site import Worker
from coordsvc_proto.admin import ExitOutcome
from coordsvc_proto.net.environment import STACKS_SIGNAL

KILLED_WITH_GROUP = "killed with its group"
_TIME_FOR_STACKS = 0.5
_KEPT_BYTES = 16 << 10
# An exception that is followed by more lines than this was not what ended the worker.
_LAST_LINES = 20
_LONGEST_QUOTE = 600


class Run:
    process: Worker

    def __init__(self, task_id: int, write: Write) -> None:
        self.task_id = task_id
        self.launch_id = secrets.token_hex(8)
        self.label = f"task {task_id}"
        self.stopped_because = ""
        """Why the launcher has chosen to end it."""
        self.failed_first = False
        """Its task had failed before the launcher ended it."""
        self.was_lost = False
        """While its process ran."""
        self.was_deserted = False
        """It was stopped because a mate had restarted without it."""
        self.killed_with_group = False
        self.follows = ""
        """The mate whose end was the cause of its own."""
        self.unprinted_error = ""
        """With which its task had failed, if the launcher left it no time to say so."""
        self.is_running = False
        self.ended_at = math.inf
        self.code = 0
        self.outcome = ExitOutcome("", "")
        """What the coordinator said of its exit."""
        self._write = write
        self._errors = b""
        self._started = time.monotonic()
        self._timers: list[asyncio.TimerHandle] = []

    def write(self, target: int, lines: bytes) -> None:
        if target == 2:
            self._errors = (self._errors + lines[-_KEPT_BYTES:])[-_KEPT_BYTES:]
        self._write(target, lines)

    def stop(self, because: str, stop_timeout: float, *, with_stacks: bool) -> None:
        self.stopped_because = because
        delay = _TIME_FOR_STACKS if with_stacks else 0.0
        if with_stacks:
            self.process.signal(STACKS_SIGNAL)
            self.process.signal(signal.SIGCONT)
        later = asyncio.get_running_loop().call_later
        self._timers = [
            later(delay, self.process.ask_to_stop, signal.SIGTERM),
            later(delay + stop_timeout + 0.01, self.process.signal, signal.SIGKILL),
        ]

    def kill_with_group(self) -> None:
        self.killed_with_group = True
        self.process.signal(signal.SIGKILL)

    async def wait(self) -> None:
        self.is_running = True
        try:
            self.code = await self.process.wait()
            self.ended_at = time.monotonic()
            self.killed_with_group &= self.code == -signal.SIGKILL  # Or it had exited just before.
        finally:
            self.is_running = False
            for timer in self._timers:
                timer.cancel()

    @property
    def age(self) -> float:
        return time.monotonic() - self._started

    @property
    def has_exited(self) -> bool:
        return self.ended_at < math.inf

    @property
    def was_ended_by_us(self) -> bool:
        return self.killed_with_group or bool(self.stopped_because)

    @property
    def cause_of_exit(self) -> str:
        return KILLED_WITH_GROUP if self.killed_with_group else self.process.cause_of_exit

    @property
    def was_preempted(self) -> bool:
        """Our own SIGTERM to a hung worker looks like a notice, and is none."""
        outcome = self.outcome
        signs = (outcome.had_notice, outcome.task_state == "left", -self.code in NOTICES)
        return (any(signs) or self.process.lost_its_machine) and not self.stopped_because

    @property
    def news(self) -> str:
        return f"{self.label} {self.cause_of_exit}"

    @property
    def sentence(self) -> str:
        return self.news.replace(" killed ", " was killed ")

    @property
    def story(self) -> str:
        """The news, with its cause as far as that is known."""
        if self.unprinted_error:
            return f"{self.label} failed: {self.unprinted_error[:_LONGEST_QUOTE]}"
        if self.stopped_because:
            return f"{self.label} was stopped, as {self.stopped_because}"
        if self.killed_with_group:
            return f"{self.label} had stopped responding, and was {KILLED_WITH_GROUP}"
        news = self.sentence
        news += "" if self.outcome.task_state else ", and had not joined the job"
        if not self.code and not self.outcome.task_state:
            return f"{news}. Workers join it by calling coordsvc_client.connect()"
        if not self.code or -self.code in (signal.SIGKILL, *NOTICES):
            return news
        return news + _last_words(self._errors.decode(errors="backslashreplace"), self.label)


def _last_words(errors: str, label: str) -> str:
    lines = [line.removeprefix(f"[{label}] ") for line in errors.split("\n")]
    lines = [line for line in lines if line.strip()]
    in_traceback, exception = False, None
    for number, (before, line) in enumerate(pairwise(lines)):
        in_traceback = before.startswith('  File "') or (in_traceback and before.startswith("  "))
        if in_traceback and not line.startswith(" ") and number >= len(lines) - _LAST_LINES:
            exception = line
    if exception:
        return f": {exception[:_LONGEST_QUOTE]}"
    return f"; its last line was: {lines[-1].strip()[:_LONGEST_QUOTE]}" if lines else ""
