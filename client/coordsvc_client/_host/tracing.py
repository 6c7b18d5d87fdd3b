"""Lets chaos tests see what a client asks and is told, without changing it."""

from collections.abc import Callable
from typing import Protocol

from coordsvc_client._session.caller import Caller
from coordsvc_client._session.state import Deliver
from coordsvc_proto import messages as m

Answered = Callable[[m.Answer | None], None]
"""Takes None for a call that was cancelled."""


class Witness(Protocol):
    def asked(self, request: m.Request) -> Answered:
        """Before the call is sent, so that no call takes effect unseen."""

    def disconnected(self) -> None: ...


def watch(caller: Caller, witness: Witness) -> None:
    """It replaces methods of this one client, so that other clients pay nothing for it."""
    session = caller.session
    answer_to, submit, stream_closed = caller.answer_to, session.submit, session.stream_closed

    async def watched_answer_to(request: m.Request, waited: float = 0.0) -> m.Answer:
        caller.check_process()
        answered, answer = witness.asked(request), None
        try:
            answer = await answer_to(request, waited)
        finally:
            answered(answer)
        return answer

    def watched_submit(request: m.Request, deliver: Deliver | None, waited: float = 0.0) -> int:
        if not isinstance(request, m.Leave) or deliver is None:
            return submit(request, deliver, waited)
        answered = witness.asked(request)

        def watched_deliver(answer: m.Answer) -> None:
            answered(answer)
            deliver(answer)

        return submit(request, watched_deliver, waited)

    def watched_stream_closed() -> None:
        if session.connected:
            witness.disconnected()
        stream_closed()

    vars(caller).update(answer_to=watched_answer_to)
    vars(session).update(submit=watched_submit, stream_closed=watched_stream_closed)
