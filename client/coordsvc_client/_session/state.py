"""One incarnation's side of the protocol: call ids, resending and acknowledgements.

It does no I/O. A transport asks it what to send, and tells it what arrives.
"""

import threading
from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass, replace

from coordsvc_client._session.unclaimed import Unclaimed, side_key
from coordsvc_proto import limits
from coordsvc_proto import messages as m
from coordsvc_proto.status import Sample

Deliver = Callable[[m.Answer], None]

_CARRIES_BEGIN_LOOP = 4
"""The first revision that reads `Barrier.begin_loop`."""


@dataclass(slots=True)
class _Pending:
    request: m.Request
    deliver: Deliver | None
    started: float
    abandoned: bool = False
    carried: bool = False
    """A begin_loop inside the call before it, whose barrier is not known to have released."""
    reconnected: bool = False


class Session:
    """Safe from any thread. `deliver` callbacks run under its lock, so they must not wait."""

    def __init__(self, hello: m.Hello, clock: Callable[[], float]) -> None:
        self.hello = hello
        self.welcome: m.Welcome | None = None
        self.ended: m.Error | None = None
        self.local_host = ""
        """The transport sets it before each stream opens."""
        self.wake: Callable[[], None] = lambda: None
        """Tells the transport that there is something to send. Must be safe in a signal handler."""
        self.on_first_word: Deliver = lambda _: None
        """Gets `Done` at the first Welcome, or the error that ends the session before it."""
        self._clock = clock
        # Reentrant, since a signal handler may call in while its own thread is inside.
        self._lock = threading.RLock()
        self._attempt = 0
        self._mark = b""
        self._welcomed_now = False
        self._revision = 0
        self._last_id = 0
        self._pending: dict[int, _Pending] = {}
        self._unsent: OrderedDict[int, None] = OrderedDict()
        self._acks: list[int] = []
        self._notice = self._notice_queued = False
        self._samples: deque[Sample] = deque()
        self._report_id = 0
        self._unclaimed = Unclaimed()
        self._refusal: m.Error | None = None
        """Why this client is leaving a coordinator that has welcomed it."""

    @property
    def connected(self) -> bool:
        return self._welcomed_now

    @property
    def leaving_as_done(self) -> bool:
        with self._lock:
            return any(
                isinstance(each.request, m.Leave) and each.request.reason is m.LeaveReason.DONE
                for each in self._pending.values()
            )

    def submit(self, request: m.Request, deliver: Deliver | None, waited: float = 0.0) -> int:
        with self._lock:
            # Whatever the caller did before this call must reach the coordinator before it.
            self._queue_notice()
            self._queue_samples()
            call_id = self._queue(request, deliver, waited)
        self.wake()
        return call_id

    def submit_with_begin_loop(
        self, request: m.Barrier, deliver: Deliver, deliver_round: Deliver
    ) -> int:
        """Returns the barrier's id. Its `begin_loop` has the next, and no answer if that fails."""
        assert request.begin_loop is not None
        with self._lock:
            self._queue_notice()
            self._queue_samples()
            call_id = self._queue(request, deliver, ids=2)
            if self.ended is None:
                carried = _Pending(request.begin_loop, deliver_round, 0.0, carried=True)
                self._pending[call_id + 1] = carried
        self.wake()
        return call_id

    def withdraw_begin_loop(self, call_id: int) -> None:
        """Takes back one that went with a barrier, however far that has got, and drops out."""
        with self._lock:
            # The coordinator may never have made this call, and then it will never answer it.
            self._pending.pop(call_id, None)
            self._unsent.pop(call_id, None)
            self.submit(m.Cancel(call_id, drop_out=True), None)

    def abandon(self, call_id: int, request: m.Request) -> None:
        """Its caller has stopped waiting."""
        with self._lock:
            if (pending := self._pending.get(call_id)) is not None:
                pending.deliver = None
                pending.abandoned = isinstance(request, _WAITS)
            elif isinstance(request, m.SideBarrier):
                self._unclaimed.on_cancel(request)
            # Even if it has been answered: the caller will never act on that release.
            drop_out = isinstance(request, m.BeginLoop | m.Barrier)
            if drop_out or (pending is not None and isinstance(request, _WAITS | m.SideBarrier)):
                self.submit(m.Cancel(call_id, drop_out), None)

    def on_side_return(self, request: m.SideBarrier) -> None:
        """Its caller has the release."""
        with self._lock:
            self._unclaimed.on_return(request)

    def notify_preemption(self) -> None:
        self._notice = True  # No lock, as signal handlers come here.
        self.wake()

    def report(self, sample: Sample) -> None:
        with self._lock:
            self._samples.append(sample)
            if len(self._samples) > limits.MAX_HISTORY_REPORTS:
                # History is lost in a long outage, but never a metric's latest value.
                older, newer = self._samples.popleft(), self._samples.popleft()
                step = older.step if newer.step is None else newer.step
                self._samples.appendleft(Sample(step, older.metrics | newer.metrics))
        self.wake()

    def stream_opened(self) -> m.Hello:
        """The first message for a new stream."""
        with self._lock:
            self._welcomed_now = False
            self._pending = {id_: each for id_, each in self._pending.items() if not each.abandoned}
            self._unsent = OrderedDict.fromkeys(
                id_ for id_, each in self._pending.items() if not each.carried
            )
            for each in self._pending.values():
                each.reconnected = True
            self._acks.clear()
            self._attempt += 1
            return replace(
                self.hello,
                attempt=self._attempt,
                job_uid=self.welcome.job_uid if self.welcome else "",
                mark=self._mark,
                # Calls are sent in order, so those past the limit have never been.
                open_calls=tuple(self._pending)[: limits.MAX_OPEN_CALLS],
            )

    def stream_closed(self) -> None:
        self._welcomed_now = False

    def next_call(self) -> m.Call | None:
        with self._lock:
            if not self._welcomed_now:
                return None
            self._queue_notice()
            if self._report_id not in self._pending:
                self._queue_samples()
            while self._unsent and len(self._pending) - len(self._unsent) < limits.MAX_OPEN_CALLS:
                call_id = next(iter(self._unsent))
                pending = self._pending[call_id]
                if isinstance(request := pending.request, m.SideBarrier):
                    if self._follows_unanswered_cancel(call_id, request):
                        return None
                    if (released := self._unclaimed.claim(request)) is not None:
                        self._answer(call_id, released)
                        continue
                del self._unsent[call_id]
                acks = tuple(self._acks[: limits.MAX_OPEN_CALLS])
                del self._acks[: len(acks)]
                return m.Call(call_id, request, acks, self._clock() - pending.started)
            return None

    def receive(self, call_id: int, body: m.ServerBody, mark: bytes = b"") -> None:
        with self._lock:
            if self.ended is not None:
                return
            self._mark = mark or self._mark
            if isinstance(body, m.Goodbye):
                self.end(body.error)
            elif isinstance(body, m.Welcome):
                self._welcomed_now, self._revision = True, body.revision
                if self.hello.group_size not in (1, body.group_size):
                    self._leave_for_lack_of_groups()
                elif self.welcome is None and self._refusal is None:
                    self.welcome = body
                    self.on_first_word(m.Done())
            else:
                self._acks.append(call_id)
                self._answer(call_id, body)
            more = self._unsent or self._samples or self._notice != self._notice_queued
        if more:
            self.wake()

    def end(self, error: m.Error) -> None:
        """Answers every call, present and future, with this error."""
        with self._lock:
            if self.ended is not None:
                return
            self.ended = error = self._refusal or error
            self._welcomed_now = False
            if self.welcome is None:
                self.on_first_word(error)
            pending, self._pending = self._pending, {}
            self._unsent.clear()
            for each in pending.values():
                if each.deliver is not None:
                    each.deliver(error)

    def _leave_for_lack_of_groups(self) -> None:
        """The coordinator has taken this task in, and would otherwise go on waiting for it."""
        message = (
            f"this task has group_size = {self.hello.group_size}, but its coordinator is from a "
            "release that has no groups; upgrade the coordinator, and use a new job name"
        )
        self._refusal = m.Error(m.ErrorCode.INVALID_REQUEST, message)
        self._unsent.clear()  # None of them may be carried out by rules that split a group.
        self._queue(m.Leave(m.LeaveReason.FAILED, message), None)

    def _answer(self, call_id: int, answer: m.Answer) -> None:
        # After a reconnect, an answer may overtake the resending of its call.
        self._unsent.pop(call_id, None)
        if (pending := self._pending.pop(call_id, None)) is None:
            return
        if isinstance(pending.request, m.SideBarrier) and isinstance(answer, m.Released):
            self._unclaimed.on_delivery(pending.request, answer)
            if pending.deliver is None:
                self._unclaimed.on_cancel(pending.request)
        elif (following := self._pending.get(call_id + 1)) is not None and following.carried:
            assert isinstance(pending.request, m.Barrier)
            self._follow(call_id + 1, following, pending.request, answer)
        if pending.deliver is not None:
            pending.deliver(answer)

    def _follow(self, call_id: int, begin: _Pending, barrier: m.Barrier, answer: m.Answer) -> None:
        """The barrier that carried this begin_loop has its answer."""
        if not isinstance(answer, m.Released):
            del self._pending[call_id]
            self._acks.append(call_id)  # A task that was lost may have an answer kept for it.
            return
        begin.request, begin.started = barrier.begin_loop_after(answer), self._clock()
        begin.carried = False
        # A coordinator that has restarted keeps the release, but not the arrival after it.
        if begin.reconnected or self._revision < _CARRIES_BEGIN_LOOP:
            self._unsent[call_id] = None

    def _follows_unanswered_cancel(self, call_id: int, request: m.SideBarrier) -> bool:
        """Then it waits a round trip, since that answer may be the release that it wants."""
        return any(
            (earlier := self._pending.get(each.request.call_id)) is not None
            and isinstance(earlier.request, m.SideBarrier)
            and side_key(earlier.request) == side_key(request)
            for id_, each in self._pending.items()
            if id_ < call_id and isinstance(each.request, m.Cancel)
        )

    def _queue(
        self, request: m.Request, deliver: Deliver | None, waited: float = 0.0, ids: int = 1
    ) -> int:
        call_id, self._last_id = self._last_id + 1, self._last_id + ids
        if self.ended is None:
            self._pending[call_id] = _Pending(request, deliver, self._clock() - waited)
            self._unsent[call_id] = None
        elif deliver is not None:
            deliver(self.ended)
        return call_id

    def _queue_notice(self) -> None:
        if self._notice and not self._notice_queued:
            self._notice_queued = True
            self._queue(m.NotifyPreemption(), None)

    def _queue_samples(self) -> None:
        if self._samples:
            samples, self._samples = tuple(self._samples), deque()
            self._report_id = self._queue(m.Report(samples), None)


# Not sent again once abandoned. Other calls are: a side barrier's arrival stands, and the rest
# take effect at once, so that cancelling one leaves its outcome open anyway.
_WAITS = m.BeginLoop | m.Barrier | m.SetupBarrier | m.WaitDeparture | m.WaitFinished | m.GetKey
