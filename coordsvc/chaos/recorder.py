"""Watches a connected client's calls, without changing them."""

from collections import Counter
from collections.abc import Callable

from coordsvc.chaos.history import CANCELLED, OK, Kind, Operation, RoundView
from coordsvc_client._client import ClientBase
from coordsvc_client._round import RoundBase, RoundState, make_release
from coordsvc_proto import messages as m
from coordsvc_proto.taskset import NO_TASKS, TaskSet

_KINDS: dict[type, Kind] = {
    m.BeginLoop: "begin_loop",
    m.Barrier: "barrier",
    m.SetupBarrier: "setup",
    m.SideBarrier: "side",
    m.DropOut: "drop_out",
    m.SetKey: "write",
    m.DeleteKey: "write",
    m.IncrementKey: "write",
}


class Recorder:
    def __init__(
        self, client: ClientBase, clock: Callable[[], float], sink: Callable[[Operation], None]
    ) -> None:
        """`sink` gets each operation when it starts, and the same object again when it ends."""
        assert client.task_id is not None
        self._who = (client.task_id, client.incarnation)
        self._clock = clock
        self._sink = sink
        self._caller = client._caller
        self._round: RoundState | None = None
        self._members: dict[int, TaskSet] = {}
        self._uses: Counter[tuple[int, str, tuple[int, ...] | None]] = Counter()
        self._answer_to = self._caller.answer_to
        self._caller.answer_to = self._record  # type: ignore[method-assign]
        now = clock()
        sink(Operation(*self._who, "connect", now, now, OK))

    async def _record(self, request: m.Request, waited: float = 0.0) -> m.Answer:
        operation = self._describe(request)
        self._sink(operation)
        try:
            answer = await self._answer_to(request, waited)
            self._note_answer(operation, request, answer)
            return answer
        except BaseException:
            operation.outcome = CANCELLED
            raise
        finally:
            operation.end = self._clock()
            self._sink(operation)

    def _describe(self, request: m.Request) -> Operation:
        operation = Operation(*self._who, _KINDS.get(type(request), "other"), self._clock())
        if isinstance(request, m.BeginLoop | m.Barrier):
            operation.excludes = request.on_timeout is m.OnTimeout.EXCLUDE
        if isinstance(request, m.Barrier | m.SetupBarrier | m.SideBarrier):
            operation.ok, operation.payload = not request.votes_no, request.payload
            tasks = None if isinstance(request, m.SideBarrier) else request.tasks
            ids = None if tasks is None else tuple(tasks)
            if isinstance(request, m.SetupBarrier):
                operation.use = (0, request.name, ids, request.occurrence)
            else:
                if tasks is not None and not self._members[request.round] - tasks:
                    ids = None  # Naming every task is the same as naming none.
                key = (request.round, request.name, ids)
                operation.use = (*key, self._uses[key])
        return operation

    def _note_answer(self, operation: Operation, request: m.Request, answer: m.Answer) -> None:
        operation.outcome = answer.code.name if isinstance(answer, m.Error) else OK
        if isinstance(answer, m.RoundStarted):
            self._round = RoundState(self._caller, answer, self._round)
            self._members[answer.number] = self._round.membership.tasks
            operation.round = _view(RoundBase(self._round))
        elif isinstance(answer, m.Released):
            if isinstance(request, m.Barrier) and self._round is not None:
                operation.release = self._round.release(answer, request.tasks)
            else:
                present = answer.members or NO_TASKS
                number = request.round if isinstance(request, m.SideBarrier) else 0
                departed = self._members.get(number, NO_TASKS) - present
                operation.release = make_release(answer, tuple(present), departed)
        # An in-round timeout ends a use for everyone, but a side barrier's only for its caller.
        timed_out = isinstance(request, m.Barrier) and operation.outcome == "BARRIER_TIMEOUT"
        if operation.use is not None and (operation.release is not None or timed_out):
            self._uses[operation.use[:3]] += 1


def _view(rnd: RoundBase) -> RoundView:
    return RoundView(
        rnd.number,
        rnd.step,
        rnd.members,
        rnd.joined,
        rnd.departed,
        rnd.sources,
        rnd.preempted,
        rnd.rolled_back_from,
        dict(rnd.metadata),
    )
