"""Turns a signal into a preemption notice for every client that asked for it."""

import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from coordsvc_client._arguments import brief
from coordsvc_proto.checks import Invalid


class _Handler:
    def __init__(self, previous: Any) -> None:
        self.previous = previous
        self.listeners: list[Callable[[], None]] = []

    def __call__(self, number: int, frame: FrameType | None) -> None:
        for notify in list(self.listeners):
            notify()
        # Python's own SIGINT handler stands for the default action, which this replaces.
        if callable(self.previous) and self.previous is not signal.default_int_handler:
            self.previous(number, frame)


def parse_signal(value: Any) -> signal.Signals:
    try:
        if isinstance(value, str):
            name = value.strip().upper()
            found = signal.Signals[name if name.startswith("SIG") else f"SIG{name}"]
        else:
            found = signal.Signals(value)
    except (KeyError, ValueError):
        raise Invalid(f"preemption_signal {brief(value)} is no signal; try 'SIGTERM'") from None
    if found in (signal.SIGKILL, signal.SIGSTOP):
        raise Invalid(f"{found.name} cannot be handled; name the warning before it, like 'SIGTERM'")
    return found


def listen(number: signal.Signals, notify: Callable[[], None]) -> Callable[[], None]:
    """Calls `notify` at each such signal, until the returned function is called."""
    if not _in_main_thread():
        raise Invalid(
            "preemption_signal works only in the main thread; connect there, "
            "or call client.notify_preemption() from a handler of your own"
        )
    current = signal.getsignal(number)
    handler = current if isinstance(current, _Handler) else _Handler(current)
    handler.listeners.append(notify)
    signal.signal(number, handler)

    def stop() -> None:
        handler.listeners.remove(notify)
        if not handler.listeners and _in_main_thread():
            _uninstall(number, handler)

    return stop


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _uninstall(number: signal.Signals, handler: _Handler) -> None:
    previous = signal.SIG_DFL if handler.previous is None else handler.previous
    if signal.getsignal(number) is handler:  # Else the program has installed another since.
        signal.signal(number, previous)


def _after_fork_in_child() -> None:
    """A data loader must still die of SIGTERM, and it is not the task that is being preempted."""
    for number in signal.Signals:
        if isinstance(handler := signal.getsignal(number), _Handler):
            _uninstall(number, handler)


os.register_at_fork(after_in_child=_after_fork_in_child)
