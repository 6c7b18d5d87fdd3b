"""Turns what one incarnation asks and is told into the operations of a history."""

from collections import Counter
from collections.abc import Callable
from functools import partial

from coordsvc.chaos.record.history import (
    CANCELLED,
    ENDED,
    OK,
    PEER_WAIT,
    UNCERTAIN,
    Kind,
    Operation,
    RoundView,
)
from coordsvc_proto import messages as m
from coordsvc_proto.membership import Membership, make_release
from coordsvc_proto.probe import Answered
from coordsvc_proto.taskset import NO_TASKS

_KINDS: dict[type, Kind] = {
    m.BeginLoop: "begin_loop",
    m.Barrier: "barrier",
    m.SetupBarrier: "setup",
    m.SideBarrier: "side",
    m.DropOut: "drop_out",
    m.SetKey: "write",
    m.DeleteKey: "write",
    m.IncrementKey: "write",
    m.Leave: "leave",
}


class Recorder:
    def __init__(
        self,
        task: int,
        incarnation: int,
        clock: Callable[[], float],
        sink: Callable[[Operation], None],
        group_size: int = 1,
    ) -> None:
        """`sink` gets each operation when it starts. Its end is filled in later."""
        self._who = (task, incarnation)
        self._clock = clock
        self._sink = sink
        self._group_size = group_size
        self._rounds: dict[int, tuple[int, Membership]] = {}
        """The step and the members of each round that it was in."""
        self._latest = 0
        self._metadata: dict[int, bytes] = {}
        self._uses: Counter[tuple[int, str, tuple[int, ...] | None]] = Counter()
        self._ahead: Operation | None = None
        """The begin_loop of its last `rnd.end`."""
        self._disconnected_since_ahead = False
        self._gave_up_begin_loop = False
        self._peer_waits: dict[int, Operation] = {}
        self._note("connect")

    def asked(self, request: m.Request) -> Answered:
        return partial(self.end, self.begin(request), request)

    def asked_to_end(self, request: m.Barrier) -> tuple[Answered, Answered | None]:
        following = request.begin_loop
        assert following is not None
        return self.asked(request), partial(self.end, self.begin_ahead(following), following)

    def awaited(self) -> None:
        assert self._ahead is not None
        self._ahead.awaited = self._clock()

    def begin_ahead(self, request: m.Request) -> Operation:
        self._ahead, self._disconnected_since_ahead = self.begin(request), False
        self._ahead.ahead = True
        return self._ahead

    def begin(self, request: m.Request) -> Operation:
        operation = Operation(*self._who, _KINDS.get(type(request), "other"), self._clock())
        if isinstance(request, m.DropOut) and self._gave_up_begin_loop:
            # That has dropped it out already, perhaps of a round that it never heard of.
            operation.kind, operation.name = "other", "DropOut"
        excludes = isinstance(request, m.BeginLoop | m.Barrier) and request.on_timeout
        if excludes and (timeout := getattr(request, "timeout", None)) is not None:
            operation.excludes_at = operation.start + timeout
        if isinstance(request, m.BeginLoop):
            following = self._rounds[self._latest][0] + 1 if self._latest else 0
            operation.name = "begin_loop"
            operation.step = following if request.step is None else request.step
        elif isinstance(request, m.Barrier | m.SetupBarrier | m.SideBarrier):
            self._describe_arrival(operation, request)
        elif isinstance(request, m.Leave):
            operation.name, operation.error = request.reason.name.lower(), request.error
        elif not isinstance(request, m.DropOut):
            operation.name = f"{type(request).__name__} {getattr(request, 'key', '')}".strip()
        self._sink(operation)
        return operation

    def end(self, operation: Operation, request: m.Request, answer: m.Answer | None) -> None:
        if isinstance(request, m.Leave) and isinstance(answer, m.Error):
            # The coordinator confirms a leaving by ending the session. So does a client in a hurry.
            confirmed = answer.code is m.ErrorCode.LEFT and answer != m.CLOSED
            answer = m.Done() if confirmed else answer
        operation.end, operation.outcome = self._clock(), CANCELLED if answer is None else OK
        if isinstance(answer, m.Error):
            operation.outcome, operation.error = answer.code.name, operation.error or answer.message
        elif isinstance(answer, m.RoundStarted):
            operation.round = self._enter(answer)
        elif isinstance(answer, m.Released) and isinstance(request, m.Barrier):
            operation.release = self._rounds[request.round][1].release(answer, request.tasks)
        elif isinstance(answer, m.Released):
            present, departed = answer.members or NO_TASKS, NO_TASKS
            if isinstance(request, m.SideBarrier):
                departed = self._rounds[request.round][1].tasks - present
            operation.release = make_release(answer, tuple(present), departed)
        if isinstance(request, m.BeginLoop):
            self._gave_up_begin_loop = answer is None or (
                self._gave_up_begin_loop and operation.round is None
            )
        elif isinstance(request, m.Barrier) and self._ahead and self._ahead.end is None:
            self._end_carrier(operation, request, answer, self._ahead)
        # An in-round timeout ends a use for everyone, but a side barrier's only for its caller.
        timed_out = isinstance(request, m.Barrier) and operation.outcome == "BARRIER_TIMEOUT"
        if operation.use is not None and (operation.release is not None or timed_out):
            self._uses[operation.use[:3]] += 1

    def peer_wait_began(self, number: int, what: str) -> None:
        wait = Operation(*self._who, "other", self._clock(), name=PEER_WAIT + what)
        self._peer_waits[number] = wait
        self._sink(wait)

    def peer_wait_ended(self, number: int) -> None:
        wait = self._peer_waits.pop(number)
        wait.end, wait.outcome = self._clock(), ENDED

    def disconnected(self) -> None:
        self._disconnected_since_ahead = True
        self._note("disconnect")

    def exited(self) -> None:
        self._note("exit")

    def _note(self, kind: Kind) -> None:
        now = self._clock()
        self._sink(Operation(*self._who, kind, now, now, OK))

    def _end_carrier(
        self, barrier: Operation, request: m.Barrier, answer: m.Answer | None, ahead: Operation
    ) -> None:
        if isinstance(answer, m.Released):
            ahead.step = request.begin_loop_after(answer).step
        elif barrier.outcome == "UNSYNCED" and self._disconnected_since_ahead:
            barrier.outcome = UNCERTAIN
            self._gave_up_begin_loop = True
        elif answer is not None:
            ahead.excludes_at = None  # It never arrived, so its timeout explains no drop-out.

    def _describe_arrival(
        self, operation: Operation, request: m.Barrier | m.SetupBarrier | m.SideBarrier
    ) -> None:
        operation.name = request.name
        operation.ok, operation.payload = not request.votes_no, request.payload
        tasks = None if isinstance(request, m.SideBarrier) else request.tasks
        ids = None if tasks is None else tuple(tasks)
        if isinstance(request, m.SetupBarrier):
            operation.use = (0, request.name, ids, request.occurrence)
            return
        operation.step, membership = self._rounds[request.round]
        if tasks is not None and not membership.tasks - tasks:
            ids = None  # Naming every task is the same as naming none.
        key = (request.round, request.name, ids)
        operation.use = (*key, self._uses[key])

    def _enter(self, news: m.RoundStarted) -> RoundView:
        last = self._rounds[self._latest][1] if self._latest else None
        membership = Membership.of(news, last, self._who[0])
        if membership is not last:
            self._metadata = dict(membership.metadata)
        self._rounds[news.number], self._latest = (news.step, membership), news.number
        return RoundView(
            news.number,
            news.step,
            membership.ids,
            tuple(news.joined),
            tuple(news.departed),
            tuple(membership.sources(news, self._group_size)) if news.joined else membership.ids,
            tuple(news.preempted),
            news.rolled_back_from,
            self._metadata,
        )
