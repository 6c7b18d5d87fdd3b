"""Holds workers still at the exact points that a test has asked for."""

from dataclasses import dataclass, field
from typing import Literal

from coordsvc.chaos.record.history import Operation
from coordsvc.chaos.record.listener import Stop
from coordsvc_proto.probe import Go

Moment = Literal["before", "arrives_at", "after"]


@dataclass(eq=False)
class Point:
    task: int
    moment: Moment
    barrier: str
    step: int | None
    call: Operation | None = None
    """The task's call, once it has got here."""
    held: list[Stop] = field(default_factory=list)

    def __str__(self) -> str:
        verb = {"before": "is about to call", "arrives_at": "arrives at", "after": "has passed"}
        where = "" if self.step is None else f" in step {self.step}"
        return f"task {self.task} {verb[self.moment]} {self.barrier!r}{where}"

    def matches(self, call: Operation) -> bool:
        step = call.step if call.round is None else call.round.step
        is_barrier = call.use is not None or call.kind == "begin_loop"
        return is_barrier and call.name == self.barrier and self.step in (None, step)

    def offer(self, stop: Stop) -> None:
        call = stop.operation
        if not self.matches(call) or stop.answered != (self.moment == "after"):
            return
        if stop.answered and not (call.round or call.release):
            return
        if call.task != self.task:
            # With the others kept away, the barrier cannot release while the test strikes.
            if self.moment == "arrives_at":
                self.held.append(stop)
        elif self.moment == "arrives_at":
            self.call = call
        elif self.call is None:
            self.call = call
            self.held.append(stop)


class Gates:
    """Every worker stops here before and after each barrier. Most stops end at once."""

    def __init__(self) -> None:
        self._points: list[Point] = []
        self._stops: list[Stop] = []
        self._closures = 0

    def on_stop(self, stop: Stop) -> None:
        for point in self._points:
            point.offer(stop)
        self._stops.append(stop)
        self._let_through()

    def arm(self, point: Point) -> None:
        self._points.append(point)
        for stop in self._stops:
            point.offer(stop)

    def disarm(self, point: Point) -> None:
        if point in self._points:
            self._points.remove(point)
            self._let_through()

    def let_go(self, point: Point, stops: list[Stop]) -> None:
        point.held = [stop for stop in point.held if stop not in stops]
        self._let_through()

    def close(self) -> None:
        """Holds every worker at its next stop, until `open`."""
        self._closures += 1

    def open(self) -> None:
        self._closures -= 1
        self._let_through()

    @property
    def armed(self) -> list[Point]:
        return self._points

    def _let_through(self) -> None:
        if not self._closures:
            held = {stop for point in self._points for stop in point.held}
            stops, self._stops = self._stops, [stop for stop in self._stops if stop in held]
            for stop in stops:
                if stop not in held:
                    stop.go(self._way_on(stop))

    def _way_on(self, stop: Stop) -> Go:
        # From any point, a test may next ask for one between a worker's two calls.
        if stop.ends_round and self._points:
            return Go.SEND_BARRIER_ALONE
        return Go.RETURN if stop.answered else Go.SEND
