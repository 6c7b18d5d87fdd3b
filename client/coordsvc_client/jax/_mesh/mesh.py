"""A worker's links to its peers. They last until they are dropped, whatever rounds pass.

Before a link counts, it carries a trial load, since a path with a wrong MTU passes a handshake and
then loses every full packet. Any task of the job, synced or not, may test a path at any time.
"""

import ipaddress
import struct
import threading
from collections.abc import Callable, Collection, Iterable
from contextlib import closing, suppress
from functools import partial

from coordsvc_client.jax._errors import StepAborted
from coordsvc_client.jax._executor import detach, spawn
from coordsvc_client.jax._mesh.links import Link, WaitLimit
from coordsvc_client.jax._mesh.port import CONNECT_TIMEOUT, DataPort, Endpoint, Purpose

_TRIAL = bytes(32 << 10)
_YES, _NO = b"\1", b"\0"
_CALL_BACK_TO = struct.Struct("!64pH65p")

_Key = tuple[Purpose, int]
"""What a link is for, and the task at its other end."""


class Mesh:
    """Each link carries data one way, from the worker that dialled it. Safe from any thread."""

    def __init__(self, port: DataPort) -> None:
        self.port = port
        self._lock = threading.Lock()
        self._outgoing: dict[_Key, Link] = {}
        self._incoming: dict[_Key, Link] = {}
        self._expected: dict[_Key, int] = {}
        """The round in which each link that has yet to come must be dialled."""
        self._closed = False
        port.serve(Purpose.PING, lambda *_: self._in_a_thread(self._answer_ping))
        port.serve(Purpose.CALL_BACK, lambda who, _: self._in_a_thread(self._call_back, who))

    def link_to(self, task_id: int, purpose: Purpose) -> Link | None:
        return self._outgoing.get((purpose, task_id))

    def link_from(self, task_id: int, purpose: Purpose) -> Link | None:
        """It is there from the moment at which that task's `connect` returns."""
        return self._incoming.get((purpose, task_id))

    def expect(self, task_id: int, purpose: Purpose, round_number: int) -> None:
        """Lets that task make the link, once and in this round, unless it is there already."""
        with self._lock:
            if (purpose, task_id) not in self._incoming:
                self._expected[purpose, task_id] = round_number
        self.port.serve(purpose, partial(self._admit, purpose))

    def connect(
        self, peer: Endpoint, purpose: Purpose, round_number: int, limit: WaitLimit
    ) -> None:
        """Makes the link, unless it is there already."""
        if (purpose, peer.task_id) in self._outgoing:
            return
        link = self._dial(peer, purpose, round_number, limit)
        with self._lock:
            if self._closed or limit.objection():
                link.close()
                raise StepAborted(limit.objection() or "train has ended")
            self._outgoing[purpose, peer.task_id] = link

    def drop(
        self, purpose: Purpose, *, but_to: Collection[int] = (), but_from: Collection[int] = ()
    ) -> None:
        """Closes the links of this purpose, and expects none."""
        with self._lock:
            self._expected = {key: at for key, at in self._expected.items() if key[0] != purpose}
            for links, kept in ((self._outgoing, but_to), (self._incoming, but_from)):
                for key in [key for key in links if key[0] == purpose and key[1] not in kept]:
                    links.pop(key).close()

    def unreachable(
        self, peers: Iterable[Endpoint], limit: WaitLimit, *, both_ways: bool = False
    ) -> dict[int, str]:
        """Tests the paths to these peers, all at once. Says what is wrong with each that fails."""
        test = partial(self._problem_with, limit=limit, both_ways=both_ways)
        tests = {each.task_id: spawn("coordsvc-ping", partial(test, each)) for each in peers}
        return {task_id: found for task_id, each in tests.items() if (found := each.result())}

    def close(self) -> None:
        self._closed = True
        self.port.close()
        for purpose in Purpose:
            self.drop(purpose)

    def _dial(self, peer: Endpoint, purpose: Purpose, round_number: int, limit: WaitLimit) -> Link:
        limit = limit.at_most(CONNECT_TIMEOUT)
        link = self.port.dial(peer, purpose, round_number, limit)
        try:
            link.send(_TRIAL, limit)
            link.receive(len(_YES), limit)
        except BaseException:
            link.close()
            raise
        link.sent = link.received = 0
        return link

    def _problem_with(self, peer: Endpoint, limit: WaitLimit, both_ways: bool) -> str | None:
        try:
            purpose = Purpose.CALL_BACK if both_ways else Purpose.PING
            with closing(self._dial(peer, purpose, 0, limit)) as link:
                if both_ways:
                    _, host, port, fingerprint = own = self.port.endpoint
                    link.send(_CALL_BACK_TO.pack(host.encode(), port, fingerprint.encode()), limit)
                    if link.receive(len(_YES), limit.at_most(2 * CONNECT_TIMEOUT)) != _YES:
                        return f"task {peer.task_id} cannot connect to {own}"
        except StepAborted as error:
            return str(error)
        return None

    def _admit(
        self, purpose: Purpose, sender: int, round_number: int
    ) -> Callable[[Link], None] | None:
        if self._expected.get((purpose, sender)) != round_number:
            return None
        return self._in_a_thread(self._take, (purpose, sender), round_number)

    def _in_a_thread(
        self, answer: Callable[..., bool], *arguments: object
    ) -> Callable[[Link], None]:
        """`answer` gets the link after its trial load, and says whether to keep it open."""

        def run(link: Link) -> None:
            limit = WaitLimit(CONNECT_TIMEOUT, lambda: "train has ended" if self._closed else None)
            kept = False
            try:
                with suppress(StepAborted):  # The caller reports it.
                    link.receive(len(_TRIAL), limit)
                    kept = answer(link, limit, *arguments)
            finally:
                if not kept:
                    link.close()

        def start(link: Link) -> None:
            detach("coordsvc-link", partial(run, link))

        return start

    def _take(self, link: Link, limit: WaitLimit, key: _Key, round_number: int) -> bool:
        link.received = 0
        with self._lock:
            if self._closed or self._expected.get(key) != round_number:
                return False
            del self._expected[key]
            self._incoming[key] = link
        link.send(_YES, limit)
        return True

    def _answer_ping(self, link: Link, limit: WaitLimit) -> bool:
        link.send(_YES, limit)
        return False

    def _call_back(self, link: Link, limit: WaitLimit, caller: int) -> bool:
        link.send(_YES, limit)
        host, port, fingerprint = _CALL_BACK_TO.unpack(link.receive(_CALL_BACK_TO.size, limit))
        with suppress(ValueError):  # No endpoint, and so no answer.
            there = Endpoint(
                caller, str(ipaddress.ip_address(host.decode())), port, fingerprint.decode()
            )
            link.send(_NO if self._problem_with(there, limit, both_ways=False) else _YES, limit)
        return False
