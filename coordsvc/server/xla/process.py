"""One JAX process, as a client of the core. It never reconnects, since jaxlib cannot."""

import asyncio
from typing import TypeVar

from coordsvc.core import Link, Received
from coordsvc.server.engine import Engine, NotLeading
from coordsvc.server.xla.faults import Fault
from coordsvc_proto import messages as m

_A = TypeVar("_A")

SHUT_DOWN = m.Error(m.ErrorCode.CANCELLED, "this process has called jax.distributed.shutdown()")


class Process:
    def __init__(self, engine: Engine, link: Link, task_id: int, incarnation: int) -> None:
        self.link = link
        self.task_id = task_id
        self.incarnation = incarnation
        """JAX's, which is random."""
        self.restarted = False
        self.registered = False
        self.fate: m.Error | None = None
        self.ended = asyncio.Event()
        self.poll_deadline: asyncio.TimerHandle | None = None
        self.barriers: dict[str, int] = {}
        """The id of its call at each."""
        self._engine = engine
        self._last_id = 0
        self._waits: dict[int, asyncio.Future[m.ServerBody]] = {}
        self._acks: list[int] = []

    def greet(self, hello: m.Hello) -> m.ServerBody | None:
        return self._submit(hello, 0)

    def step(self, request: m.Request) -> m.ServerBody | None:
        """Returns the answer before it is stored, so that several calls can be one action.

        Nobody may be told of it until the engine has been flushed.
        """
        self.check()
        return self.send(request)

    def send(self, request: m.Request) -> m.ServerBody | None:
        self._last_id += 1
        acks, self._acks = tuple(self._acks), []
        answer = self._submit(m.Call(self._last_id, request, acks), self._last_id)
        if answer is not None:
            self._acks.append(self._last_id)
        return answer

    async def ask(self, request: m.Request, kind: type[_A], barrier: str | None = None) -> _A:
        """Cancelling it withdraws the call."""
        self.step(request)
        call_id = self._last_id
        wait = self._waits[call_id] = asyncio.get_running_loop().create_future()
        if barrier is not None:
            self.barriers.setdefault(barrier, call_id)
        try:
            return expect(await wait, kind)
        except asyncio.CancelledError:
            if self.fate is None:
                self.send(m.Cancel(call_id))
            raise
        finally:
            del self._waits[call_id]
            if barrier is not None and self.barriers.get(barrier) == call_id:
                del self.barriers[barrier]

    def receive(self, call_id: int, body: m.ServerBody) -> None:
        if call_id:
            self._acks.append(call_id)
        if (wait := self._waits.get(call_id)) is not None and not wait.done():
            wait.set_result(body)

    def check(self) -> None:
        if self.fate is not None:
            raise Fault.of(self.fate)

    def end(self, fate: m.Error) -> None:
        self.fate = fate
        self.ended.set()
        if self.poll_deadline is not None:
            self.poll_deadline.cancel()
        for wait in self._waits.values():
            if not wait.done():
                wait.set_result(fate)

    def _submit(self, message: m.Hello | m.Call, call_id: int) -> m.ServerBody | None:
        if (effects := self._engine.submit(Received(self.link, message))) is None:
            return m.Error(m.ErrorCode.UNAVAILABLE, str(NotLeading()))
        mine = ((self.link, call_id), (self.link, 0))
        return next((s.body for s in effects.sends if any(to in s.to for to in mine)), None)


def expect(answer: m.ServerBody | None, kind: type[_A]) -> _A:
    if isinstance(answer, m.Goodbye):
        answer = answer.error
    if isinstance(answer, m.Error):
        raise Fault.of(answer)
    assert isinstance(answer, kind)
    return answer
