"""How long the survivors wait after a worker is killed, or frozen."""

import os
import signal
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from benchmarks.results import Check, Repeat, Row, failing_into, ratio
from benchmarks.settings import Settings, progress
from benchmarks.strikes import TASKS, Strike, trial
from benchmarks.systems import BLOCKING, JAX, LIGHTHOUSE, TCP_STORE, System
from benchmarks.turns import Turn, take_turns
from coordsvc.core import Timing

KILL = "stall after SIGKILL"
_ALLOWANCE = 0.05
_TIGHT_GRACE = 0.1
_SAMPLES = 5
_SLOW_SAMPLES = 3
# Heartbeat timeouts to try, in seconds. JAX takes only whole ones.
_LADDERS = {JAX: (1, 2, 3, 5), LIGHTHOUSE: (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5)}
# Seconds between two beats, by default. A fault just after a beat stalls the others longest.
_BEAT_PERIODS = {BLOCKING: 1.0, JAX: 50.0, LIGHTHOUSE: 0.1}
_HOGS_A_CORE = 2


def measure(settings: Settings) -> Iterator[Row]:
    ours = _our_rows() if settings.wants(BLOCKING.name) else {}
    peers = [each for each in (JAX, LIGHTHOUSE) if settings.wants(each.name)]
    slow = {Strike(each): _row(each, "its defaults") for each in peers}
    if ours:
        frozen = replace(_row(BLOCKING, "its defaults"), what="stall after SIGSTOP")
        slow = {Strike(BLOCKING, fault=signal.SIGSTOP): frozen} | slow
    if settings.quick:
        slow = {strike: row for strike, row in slow.items() if strike.system is LIGHTHOUSE}
    with ExitStack() as stack:
        waiting = []
        for strike, row in reversed(slow.items()):  # They idle beside the other rows.
            with failing_into(row):
                for delay in _phases(strike, settings.repeats(_SLOW_SAMPLES)):
                    waiting.append((row, stack.enter_context(trial(strike, delay, 240))))
        _sample(ours, settings)
        for strike, row in ours.items():
            row.checks.append(_target(strike, row.median))
        yield from ours.values()
        launched = next(iter(ours.values())).median if ours else None
        for system in peers:
            yield _beside(_tightest(system, settings), launched)
        progress("Waiting for the default heartbeat timeouts")
        for row, started in waiting:
            with failing_into(row):
                row.repeats.append(Repeat([started.stall()]))
    yield from (_beside(row, launched) for row in slow.values())
    if settings.wants(TCP_STORE.name):
        note = "It has no membership: the survivors wait out their timeout, and then fail."
        yield replace(_row(TCP_STORE, "cannot go on"), notes=[note])


def _our_rows() -> dict[Strike, Row]:
    strikes = {
        "under coordsvc run": Strike(BLOCKING, launched=True),
        "under coordsvc run, behind its relay": Strike(BLOCKING, launched=True, relayed=True),
        "default grace": Strike(BLOCKING),
        f"grace {_TIGHT_GRACE} s": Strike(BLOCKING, grace=_TIGHT_GRACE),
        "no grace": Strike(BLOCKING, grace=0),
        f"grace {_TIGHT_GRACE} s, behind a relay": Strike(
            BLOCKING, grace=_TIGHT_GRACE, relayed=True
        ),
    }
    return {strike: _row(BLOCKING, layout) for layout, strike in strikes.items()}


def _target(strike: Strike, stall: float | None) -> Check:
    if strike.launched:
        return Check(stall, "seconds", "in all", "<", _ALLOWANCE)
    grace = Timing().reconnect_grace if strike.grace is None else strike.grace
    return Check(stall and stall - grace, "seconds", "over the grace", "<", _ALLOWANCE)


def _row(system: System, layout: str) -> Row:
    return Row(KILL, system.label, TASKS, layout)


def _beside(row: Row, launched: float | None) -> Row:
    if row.what == KILL:
        row.checks.append(Check(ratio(row.median, launched), "ratio", "coordsvc run"))
    return row


def _tightest(system: System, settings: Settings) -> Row:
    soak, hogs = 1 if settings.quick else 5, _HOGS_A_CORE * len(os.sched_getaffinity(0))
    for heartbeat in _LADDERS[system]:
        row, strike = _row(system, "tightest workable"), Strike(system, heartbeat)
        with (
            failing_into(row),
            trial(replace(strike, soak=soak), 0, soak + heartbeat + 5, hogs) as it,
        ):
            it.stall()
        _sample({strike: row}, settings)
        if not row.failure:
            row.notes.append(
                f"A heartbeat timeout of {heartbeat:g} s: the first of "
                f"{', '.join(map(str, _LADDERS[system]))} with which no live task was taken for "
                f"dead in {soak} s beside {hogs} busy processes. A real network would need more."
            )
            break
        progress(f"{system.label} does not work with a timeout of {heartbeat} s: {row.failure}")
    return row


def _sample(rows: dict[Strike, Row], settings: Settings) -> None:
    def once(strike: Strike, delays: Iterator[float]) -> list[Repeat]:
        with trial(strike, next(delays), 30) as started:
            return [Repeat([started.stall()])]

    count = settings.repeats(_SAMPLES)
    turns = [Turn([row], partial(once, x, _phases(x, count))) for x, row in rows.items()]
    take_turns(turns, settings, _SAMPLES)


def _phases(strike: Strike, count: int) -> Iterator[float]:
    """Delays that spread the faults evenly between two beats."""
    period = strike.heartbeat or _BEAT_PERIODS[strike.system]  # A timeout is whole periods.
    if strike.system.is_ours and strike.fault is signal.SIGKILL:
        period = 0  # No heartbeat is involved.
    return ((index + 0.5) / count * period for index in range(count))
