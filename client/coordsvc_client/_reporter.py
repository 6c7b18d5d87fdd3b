"""Takes `client.report` to the session without ever making the caller wait."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from coordsvc_client import _arguments as arguments
from coordsvc_client._session.state import Session
from coordsvc_proto import checks, limits
from coordsvc_proto.checks import Invalid
from coordsvc_proto.status import Sample

_log = logging.getLogger("coordsvc_client")


class Reporter:
    """JAX computes in the background, and `float(loss)` waits for it, so a thread does that."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._lock = threading.RLock()
        self._names: set[str] = set()
        self._backlog: deque[tuple[int | None, dict[str, Any]]] = deque()
        self._draining = False
        self._on_drained: list[Callable[[], None]] = []

    def report(self, metrics: Mapping[str, Any], step: Any) -> None:
        if not isinstance(metrics, Mapping):
            raise Invalid(f"metrics must map names to numbers, not be {arguments.brief(metrics)}")
        step = arguments.optional_integer(step, "step")
        Sample(step, dict.fromkeys(metrics, 0.0))  # Checks the step and the names.
        values = {name: _number_or_future(name, value) for name, value in metrics.items()}
        with self._lock:
            names = self._names | values.keys()
            remedy = "keep the step and other changing parts out of the names"
            checks.within("MAX_METRICS", len(names), "the number of metric names", remedy)
            self._names = names
            if not self._draining and all(isinstance(each, float) for each in values.values()):
                self._session.report(Sample(step, values))
                return
            if len(self._backlog) >= limits.MAX_HISTORY_REPORTS:
                older_step, older = self._backlog.pop()
                step, values = older_step if step is None else step, older | values
            self._backlog.append((step, values))
            if not self._draining:
                self._draining = True
                threading.Thread(target=self._drain, name="coordsvc-reports", daemon=True).start()

    def call_when_drained(self, callback: Callable[[], None]) -> bool:
        """False, with no call, if nothing is left to wait for."""
        with self._lock:
            if self._draining:
                self._on_drained.append(callback)
            return self._draining

    def _drain(self) -> None:
        while True:
            with self._lock:
                if not self._backlog:
                    self._draining = False
                    while self._on_drained:
                        self._on_drained.pop()()
                    return
                step, values = self._backlog.popleft()
            numbers = {}
            for name, value in values.items():
                try:
                    numbers[name] = float(value)
                except Exception as error:  # Its computation failed, or its buffer was donated.
                    _log.warning("the metric %r was not reported: %s", name, error)
            self._session.report(Sample(step, numbers))


def _number_or_future(name: str, value: Any) -> Any:
    shape = getattr(value, "shape", ())
    if shape != ():
        raise Invalid(f"the metric {name!r} has shape {tuple(shape)}; reduce it to a scalar")
    try:
        if hasattr(value, "is_ready") and not value.is_ready():
            return value
        return float(value.__float__())
    except Exception:
        shown = arguments.brief(value)
        raise Invalid(f"the metric {name!r} must be a real number, not {shown}") from None
