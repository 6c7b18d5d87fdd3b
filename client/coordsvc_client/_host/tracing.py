"""Lets chaos tests see what a client asks and is told, without changing it."""

from dataclasses import replace
from typing import Protocol

from coordsvc_client._session.caller import Caller, NextRound
from coordsvc_client._session.state import Deliver
from coordsvc_proto import messages as m
from coordsvc_proto.probe import Answered


class Witness(Protocol):
    def asked(self, request: m.Request) -> Answered:
        """Before the call is sent, so that no call takes effect unseen."""

    def asked_to_end(self, request: m.Barrier) -> tuple[Answered, Answered | None]:
        """For the barrier, and for its begin_loop. That is None if the barrier must go alone."""

    def awaited(self) -> None:
        """The program has begun to wait for that begin_loop."""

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

    _watch_ends(caller, witness)
    vars(caller).update(answer_to=watched_answer_to)
    vars(session).update(submit=watched_submit, stream_closed=watched_stream_closed)


def _watch_ends(caller: Caller, witness: Witness) -> None:
    """Shows the one request of `rnd.end` as the two calls that it stands for."""
    answer_to, end_round = caller.answer_to, caller.end_round
    answer_for, withdraw = caller.answer_for, caller.withdraw
    standing: dict[NextRound, Answered] = {}

    def close(next_round: NextRound, answer: m.Answer | None) -> None:
        if (answered := standing.pop(next_round, None)) is not None:
            answered(answer)

    async def watched_end_round(request: m.Barrier, next_round: NextRound) -> m.Answer:
        caller.check_process()
        (answered, begun), answer = witness.asked_to_end(request), None
        try:
            if begun is None:
                answer = await answer_to(replace(request, begin_loop=None, step_unless_ok=None))
            else:
                standing[next_round] = begun
                answer = await end_round(request, next_round)
        finally:
            answered(answer)
            if not isinstance(answer, m.Released):
                close(next_round, answer)
        return answer

    async def watched_answer_for(next_round: NextRound) -> m.Answer:
        witness.awaited()
        close(next_round, answer := await answer_for(next_round))
        return answer

    def watched_withdraw(next_round: NextRound) -> None:
        close(next_round, None)
        withdraw(next_round)

    vars(caller).update(
        end_round=watched_end_round, answer_for=watched_answer_for, withdraw=watched_withdraw
    )
