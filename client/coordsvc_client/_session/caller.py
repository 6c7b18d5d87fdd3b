"""Makes a call and waits for its answer."""

import os
from collections.abc import Callable
from typing import TypeVar

from coordsvc_client._errors import CoordinationError, InvalidRequest, RoundKey, to_exception
from coordsvc_client._session.state import Session
from coordsvc_client._session.waiters import Waiter
from coordsvc_proto.messages import Answer, Error, Request

_A = TypeVar("_A")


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
