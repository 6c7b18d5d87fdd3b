"""Makes a call and waits for its answer."""

import os
from collections.abc import Callable
from typing import TypeVar

from coordsvc_client._errors import CoordinationError, InvalidRequest, RoundKey, to_exception
from coordsvc_client._session.state import Session
from coordsvc_client._session.waiters import Waiter
from coordsvc_proto.messages import Answer, Barrier, Error, Released, Request

_A = TypeVar("_A")


class NextRound:
    """The begin_loop that goes with a round's last barrier, until a caller takes its answer."""

    def __init__(self) -> None:
        self.call_id = 0
        """0 unless the call stands."""
        self.step: int | None = None
        """The one that it reports."""
        self.answer: Answer | None = None
        self.waiter: Waiter | None = None

    def deliver(self, answer: Answer) -> None:
        self.answer = answer
        if (waiter := self.waiter) is not None:
            waiter.deliver(answer)


class Caller:
    def __init__(self, session: Session, new_waiter: Callable[[], Waiter]) -> None:
        self.session = session
        self.new_waiter = new_waiter
        self.told_of_end = False
        """The error that ended the session has been raised to the program."""
        self._pid = os.getpid()

    @property
    def forked(self) -> bool:
        return os.getpid() != self._pid

    def check_process(self) -> None:
        if self.forked:
            raise InvalidRequest(
                f"this client belongs to process {self._pid}, and cannot be used in its forked "
                "child; call it from the parent, or connect in a process started with 'spawn'"
            )

    def round_key(self, number: int) -> RoundKey:
        return (self.session.hello.nonce, number)

    async def answer_to(self, request: Request, waited: float = 0.0) -> Answer:
        self.check_process()
        waiter = self.new_waiter()
        call_id = self.session.submit(request, waiter.deliver, waited)
        try:
            answer = await waiter.wait()
        except BaseException:
            self.session.abandon(call_id, request)
            raise
        assert answer is not None
        return answer

    async def end_round(self, request: Barrier, next_round: NextRound) -> Answer:
        """The barrier's answer. `next_round` then stands if that is a release."""
        self.check_process()
        waiter = self.new_waiter()
        call_id = self.session.submit_with_begin_loop(request, waiter.deliver, next_round.deliver)
        next_round.call_id = call_id + 1
        try:
            answer = await waiter.wait()
        except BaseException:
            # First, or a task that has been released could be admitted between the two.
            self.withdraw(next_round)
            self.session.abandon(call_id, request)
            raise
        assert answer is not None
        if isinstance(answer, Released):
            next_round.step = request.begin_loop_after(answer).step
        else:
            next_round.call_id = 0
        return answer

    async def answer_for(self, next_round: NextRound) -> Answer:
        if next_round.answer is None:
            # Only now, since this may be another thread or event loop than the barrier's.
            waiter = next_round.waiter = self.new_waiter()
            try:
                if next_round.answer is None:
                    await waiter.wait()
            except BaseException:
                self.withdraw(next_round)
                raise
        assert next_round.answer is not None
        next_round.call_id = 0
        return next_round.answer

    def withdraw(self, next_round: NextRound) -> None:
        """Drops the task out, if that call stands."""
        call_id, next_round.call_id = next_round.call_id, 0
        if call_id:
            self.session.withdraw_begin_loop(call_id)

    async def call(self, request: Request, kind: type[_A], round_number: int | None = None) -> _A:
        return self.expect(await self.answer_to(request), kind, round_number)

    def expect(self, answer: Answer, kind: type[_A], round_number: int | None = None) -> _A:
        """Raises an error answer. An `Unsynced` is marked as belonging to `round_number`."""
        if isinstance(answer, kind):
            return answer
        if not isinstance(answer, Error):
            raise CoordinationError(
                f"the coordinator answered {type(answer).__name__} where {kind.__name__} was due; "
                "check that it and this client are compatible releases"
            )
        self.told_of_end |= answer is self.session.ended
        raise to_exception(answer, None if round_number is None else self.round_key(round_number))
